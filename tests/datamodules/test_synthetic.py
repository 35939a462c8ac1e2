from datamodules import PartData, SyntheticVehicles


def test_synthetic_vehicles_are_seeded_varied_and_marked(vehicle_dataset):
    data = SyntheticVehicles(8, 3, levels=[0])

    assert data.synthetic
    assert data.test_samples[2].load_image() == PartData(vehicle_dataset, levels=[0]).test_samples[2].load_image()
    assert len({sample.digest for sample in data.train_samples + data.test_samples}) == 10
    vehicles = [sample.objects[0] for sample in data.train_samples]
    is_door_on_left = {bool(vehicle.parts[0].box[0] < vehicle.box[[0, 2]].mean() - 20) for vehicle in vehicles}
    assert is_door_on_left == {False, True}
