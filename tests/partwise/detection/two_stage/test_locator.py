import pytest
import torch
import torch.nn.functional as F

from partwise.detection.two_stage.locator import LocatorOutput, compute_locator_loss


def compute_naive_locator_loss(output, instance_maps, object_boxes):
    cell_losses = []
    cell_weights = []
    pooled_losses = []
    for image_index, instance_map in enumerate(instance_maps.flatten(1)):
        for object_index in set(instance_map.tolist()) - {0}:
            is_member = instance_map == object_index
            box = object_boxes[image_index, object_index]
            residuals = output.boxes[image_index, is_member] - box
            errors = output.log_errors[image_index, is_member].exp()
            cell_losses.append((residuals.abs() / errors + errors.log()).mean(dim=1))
            cell_weights.append(torch.full((len(residuals),), len(residuals) ** -0.5))
            pooled_residuals = (residuals / errors**2).sum(dim=0) / (1 / errors**2).sum(dim=0)
            pooled_losses.append((10 * pooled_residuals.abs() / (box[2:] - box[:2]).repeat(2)).log1p())

    loss = 2 * F.binary_cross_entropy_with_logits(output.logits, (instance_maps.flatten(1) > 0).float())
    if not cell_losses:
        return loss
    weights = torch.cat(cell_weights)
    return loss + (torch.cat(cell_losses) * weights).sum() / weights.sum() + torch.cat(pooled_losses).mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("object_counts", [(3, 0, 1), (0, 0, 0)])
def test_locator_loss_matches_loop_over_objects(object_counts, device):
    output = LocatorOutput(torch.randn(3, 30), 5 * torch.randn(3, 30, 4), torch.randn(3, 30, 4))
    instance_maps = torch.stack([torch.randint(count + 1, (5, 6), dtype=torch.int16) for count in object_counts])
    corners = torch.rand(3, 4, 2)
    object_boxes = torch.cat([corners, corners + 1 + 4 * torch.rand(3, 4, 2)], dim=2)
    for image_boxes, count in zip(object_boxes, object_counts, strict=True):
        image_boxes[1 + count :] = 0  # The padding of a batch

    device_output = LocatorOutput(*(values.to(device) for values in output))
    actual = compute_locator_loss(device_output, instance_maps.to(device), object_boxes.to(device))

    expected = compute_naive_locator_loss(output, instance_maps, object_boxes)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
