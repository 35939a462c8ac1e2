import pickle
import shutil

import numpy as np
import pytest
import timm
import torch
from lightning import LightningModule, Trainer, seed_everything
from timm.data import create_transform
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms.functional import to_tensor

from datamodules import CategoryData, PartData, SyntheticBodies, SyntheticVehicles
from datamodules.datasets import DistributedBatchSampler
from partwise import InputError
from partwise.data import BatchDataset
from partwise.io.images import find_images
from tests.helpers import BACKBONE, QUIET_TRAINER_ARGS, save_image, write_coco

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


class PlainDetector(LightningModule):
    def __init__(self, part_count):
        super().__init__()
        backbone = torch.nn.Conv2d(3, 4, kernel_size=8, stride=8)
        backbone.out_channels = 4
        anchors = AnchorGenerator(sizes=((16, 32),), aspect_ratios=((1.0,),))
        self.model = FasterRCNN(backbone, part_count + 1, 64, 96, rpn_anchor_generator=anchors)
        self.losses = []

    def training_step(self, batch):
        loss = sum(self.model(*batch).values())
        self.losses.append(loss.item())
        return loss

    def predict_step(self, batch):
        return self.model(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class PlainClassifier(LightningModule):
    def __init__(self, category_count, compute_loss):
        super().__init__()
        self.model = timm.create_model(BACKBONE, num_classes=category_count)
        self.compute_loss = compute_loss
        self.losses = []

    def training_step(self, batch):
        images, labels = batch
        loss = self.compute_loss(self.model(images), labels)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


class IndexDataset(BatchDataset):
    def __init__(self, item_sizes):
        self.item_sizes = item_sizes

    def __len__(self):
        return len(self.item_sizes)

    def __getitem__(self, request):
        return torch.tensor(request.indices)


class IndexProvider(LightningModule):
    def create_dataset(self, samples, stage):
        return IndexDataset([0] * len(samples))

    def predict_step(self, batch):
        return batch


@pytest.fixture(autouse=True)
def seed_generators(monkeypatch):
    # Setting the variables through monkeypatch first makes it restore them after `seed_everything`.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    torch.manual_seed(0)


def create_trainer(accelerator="cpu", **arguments):
    return Trainer(accelerator=accelerator, devices=1, **QUIET_TRAINER_ARGS, **arguments)


def get_image_ids(loader):
    return [int(target["image_id"]) for _, targets in loader for target in targets]


@pytest.mark.parametrize("accelerator", DEVICES)
def test_part_data_trains_torchvision_detector(shape_dataset, accelerator):
    data = PartData(shape_dataset, levels=[0], val_fraction=0, batch_size=4, min_epoch_size=0, num_workers=1)
    module = PlainDetector(len(data.part_names))
    trainer = create_trainer(accelerator, max_epochs=1)

    trainer.fit(module, data)
    predictions = trainer.predict(module, data)

    assert len(module.losses) == 10
    assert np.mean(module.losses[-3:]) < module.losses[0]
    assert sum(len(batch) for batch in predictions) == 10


@pytest.mark.parametrize("accelerator", DEVICES)
@pytest.mark.parametrize(
    ("dataset_fixture", "compute_loss"),
    [("color_class_dataset", F.cross_entropy), ("color_voc_dataset", F.binary_cross_entropy_with_logits)],
)
def test_category_data_trains_timm_classifier(request, dataset_fixture, compute_loss, accelerator):
    data = CategoryData(request.getfixturevalue(dataset_fixture), image_size=32, batch_size=18)
    module = PlainClassifier(len(data.categories), compute_loss)

    create_trainer(accelerator, max_steps=24).fit(module, data)

    assert np.mean(module.losses[-3:]) < module.losses[0] / 2


def test_part_data_omits_difficult_boxes_only_from_training_targets(tmp_path):
    rows = [("wheel", [50, 30, 20, 10]), ("door", [4, 6, 20, 10], {"difficult": 1})]
    for seed, split in enumerate(("train", "test")):
        save_image(tmp_path / split / "a.png", seed)
        save_image(tmp_path / split / "negative.png", seed + 2)
        write_coco(tmp_path / f"{split}.json", {"a.png": rows, "negative.png": []})
    data = PartData(tmp_path, levels=[0], val_fraction=0)

    image, train_target = data.train_dataset[0]
    [(test_images, test_targets)] = data.test_dataloader()

    assert data.part_names == ["door", "wheel"]
    torch.testing.assert_close(image, to_tensor(data.train_samples[0].load_image()))
    assert train_target["boxes"].tolist() == [[50, 30, 64, 40]]
    assert train_target["labels"].tolist() == [2]
    assert data.train_dataset[1][1]["boxes"].shape == (0, 4)
    assert isinstance(test_images, list)
    assert [target["labels"].tolist() for target in test_targets] == [[2, 1], []]
    assert test_targets[0]["difficult"].tolist() == [False, True]


def test_category_data_yields_normalized_images_and_class_indices(color_class_dataset):
    data = CategoryData(color_class_dataset, image_size=40, batch_size=21)

    [(images, labels)] = data.test_dataloader()

    assert images.shape == (21, 3, 40, 40)
    assert images.min() < -1 < 1 < images.max()
    assert [(data.categories[label],) for label in labels] == [sample.labels for sample in data.test_samples]


def test_category_data_yields_multi_hot_labels(color_voc_dataset):
    _, labels = next(iter(CategoryData(color_voc_dataset, image_size=8, batch_size=2).test_dataloader()))

    torch.testing.assert_close(labels, torch.tensor([[1.0, 0, 0], [0, 1, 1]]))


def test_category_data_applies_train_transform_only_to_training(color_class_dataset):
    data = CategoryData(color_class_dataset, transform=to_tensor, train_transform=create_transform(16, True))

    assert data.train_dataset[0][0].shape == (3, 16, 16)
    assert data.test_dataset[0][0].shape == (3, 96, 128)


def test_dataset_is_picklable_and_works_in_stock_data_loader(vehicle_dataset):
    data = PartData(vehicle_dataset, levels=[1])
    dataset = pickle.loads(pickle.dumps(data.test_dataset))

    actual = list(DataLoader(dataset, batch_size=8, collate_fn=dataset.collate))

    torch.testing.assert_close(actual, list(data.test_dataloader()), rtol=0, atol=0)


def test_batches_do_not_depend_on_worker_count(shape_dataset, color_class_dataset):
    def load_batches(num_workers):
        parts = PartData(shape_dataset, levels=[2], min_epoch_size=0, num_workers=num_workers)
        random_transform = create_transform(16, is_training=True)
        categories = CategoryData(color_class_dataset, train_transform=random_transform, num_workers=num_workers)
        loaders = [parts.train_dataloader(), parts.test_dataloader(), categories.train_dataloader()]
        return [list(loader) for loader in loaders for _epoch in range(2)]

    torch.testing.assert_close(load_batches(2), load_batches(0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("data_class", "dataset_fixture"), [(PartData, "shape_dataset"), (CategoryData, "color_class_dataset")]
)
def test_worker_reports_damaged_image_as_one_input_error(request, tmp_path, data_class, dataset_fixture):
    data = data_class(shutil.copytree(request.getfixturevalue(dataset_fixture), tmp_path / "data"), num_workers=2)
    damaged_path = data.train_samples[3].path
    damaged_path.write_bytes(damaged_path.read_bytes()[:100])

    with pytest.raises(InputError) as error:
        list(data.train_dataloader())

    assert str(error.value).startswith(f"{damaged_path}: ")
    assert "\n" not in str(error.value)


def test_training_order_follows_seed_everything_and_changes_each_epoch(shape_dataset):
    data = PartData(shape_dataset, min_epoch_size=0)

    def load_two_epochs(seed):
        seed_everything(seed, verbose=False)
        loader = data.train_dataloader()
        return get_image_ids(loader), get_image_ids(loader)

    first_epoch, second_epoch = load_two_epochs(1)

    assert sorted(first_epoch) == list(range(36))
    assert first_epoch != second_epoch
    assert load_two_epochs(1) == (first_epoch, second_epoch)
    assert load_two_epochs(2)[0] != first_epoch


def test_dataset_provider_is_used_only_while_trainer_runs(shape_dataset):
    data = PartData(shape_dataset, levels=[0])

    batches = create_trainer().predict(IndexProvider(), data)

    assert torch.cat(batches).tolist() == list(range(10))
    assert get_image_ids(data.predict_dataloader()) == list(range(10))


def test_setup_reads_only_the_splits_of_its_stage(shape_dataset, tmp_path):
    root = shutil.copytree(shape_dataset, tmp_path / "data")
    (root / "train" / "0.png").write_bytes(b"damaged")
    data = PartData(root, levels=[0])

    data.setup("test")
    with pytest.raises(InputError, match=r"0\.png: damaged"):
        data.setup("fit")


def test_prepare_data_writes_synthetic_images(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path))
    datamodules = [SyntheticVehicles(2, 1), SyntheticBodies(2)]
    assert find_images(tmp_path) == []

    for data in datamodules:
        data.prepare_data()

    assert len(find_images(tmp_path)) == 5


@pytest.mark.parametrize("shuffle_seed", [None, 0])
def test_sampler_distributes_the_same_batches_of_similar_sizes_to_ranks(shuffle_seed):
    item_sizes = np.random.default_rng(0).random(50)

    def list_batches(num_replicas, rank):
        sampler = DistributedBatchSampler(IndexDataset(item_sizes), 4, shuffle_seed, 0, num_replicas, rank)
        return [tuple(request.indices) for request in sampler]

    all_batches = list_batches(1, 0)
    first_rank_batches = list_batches(2, 0)
    second_rank_batches = list_batches(2, 1)

    assert sorted(index for batch in all_batches for index in batch) == list(range(50))
    assert len(first_rank_batches) == len(second_rank_batches)
    assert set(first_rank_batches + second_rank_batches) == set(all_batches)
    assert np.mean([np.ptp(item_sizes[list(batch)]) for batch in all_batches]) < 0.3
