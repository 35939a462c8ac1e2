import pytest
import torch
from torchvision.models.detection.image_list import ImageList

from partwise import saving
from partwise.detection.faster_rcnn.postprocessing import classify_regions, propose_regions
from tests.stored.archives import disable_bfloat16


@pytest.fixture
def network(stored_archive):
    network = saving.load_model(stored_archive / "rcnn").network
    for parameter in (*network.rpn.parameters(), *network.roi_heads.parameters()):
        torch.nn.init.normal_(parameter, std=0.05)  # Dense weights give scores without ties.
    with disable_bfloat16(), torch.no_grad():
        yield network


@pytest.fixture
def images():
    return ImageList(torch.zeros(2, 3, 96, 128), [(96, 128)] * 2)


@pytest.fixture
def features():
    strides = (4, 8, 16, 32)
    return {str(level): torch.randn(2, 4, 96 // stride, 128 // stride) for level, stride in enumerate(strides)}


def test_propose_regions_matches_torchvision(network, images, features):
    expected, _ = network.rpn(images, features)
    torch.testing.assert_close(propose_regions(network.rpn, images, features), torch.stack(expected))


def test_classify_regions_matches_torchvision(network, images, features):
    proposals, _ = network.rpn(images, features)
    proposals[1] = proposals[1][:7]
    expected_detections, _ = network.roi_heads(features, proposals, images.image_sizes)

    detections = classify_regions(network.roi_heads, images, features, proposals)

    for (boxes, scores, labels), expected in zip(detections, expected_detections, strict=True):
        assert len(boxes) > 0
        torch.testing.assert_close({"boxes": boxes, "scores": scores, "labels": labels + 1}, expected)
