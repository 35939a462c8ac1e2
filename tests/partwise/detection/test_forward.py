"""The properties that every detection network's `forward` has, on the stored models."""

import pytest
import torch
from torchvision.transforms.functional import pil_to_tensor

from partwise import saving
from partwise.runtime.precision import autocast_on_gpu
from tests.partwise.detection.builders import make_shape_image
from tests.stored.archives import disable_bfloat16


@pytest.fixture(autouse=True)
def use_float32_on_cpu():
    with disable_bfloat16(), torch.no_grad():
        yield


@pytest.fixture(params=["detect", "deepvoting", "kvc", "vt", "rcnn"])
def detector(request, stored_archive):
    return saving.load_model(stored_archive / request.param)


@pytest.fixture
def images():
    pil_images = [
        make_shape_image((200, 160), [50, 20, 160, 130]),
        make_shape_image((330, 150), [10, 20, 120, 130], [200, 30, 290, 120]),
        make_shape_image((200, 160), [10, 50, 100, 150]),
    ]
    return [pil_to_tensor(image) for image in pil_images]


def test_forward_of_batch_equals_forward_of_each_image(detector, images):
    batch_output = detector(images)

    for image_index, image in enumerate(images):
        expected = detector([image])
        is_in_image = batch_output.image_indices == image_index
        scores = batch_output.scores[is_in_image]
        assert len(scores) > 0
        assert (scores.diff() <= 0).all()
        torch.testing.assert_close(scores[:3], expected.scores[:3], atol=1e-3, rtol=1e-2)
        # Detections with equal scores may change their order.
        box_errors = (batch_output.boxes[is_in_image] - expected.boxes[0]).abs().amax(dim=1)
        assert box_errors[batch_output.labels[is_in_image] == expected.labels[0]].min() < 0.5


def test_forward_accepts_float_images(detector, images):
    torch.testing.assert_close(detector([images[0] / 255]), detector(images[:1]))


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, marks=pytest.mark.gpu),
    ],
)
def test_forward_returns_float32_under_autocast(detector, images, device, dtype):
    with torch.autocast(device, dtype):
        output = detector.to(device)([image.to(device) for image in images])

    for values in (output.boxes, output.scores):
        assert values.dtype == torch.float32
        assert values.device.type == device
        assert values.isfinite().all()


@pytest.mark.gpu
def test_forward_on_cuda_matches_cpu(detector, images):
    expected = detector(images)
    actual = detector.cuda()([image.cuda() for image in images])

    # The tolerance covers the half-precision layers. In flat regions, rounding decides which cell is the peak.
    for image_index in range(len(images)):
        expected_score = expected.scores[expected.image_indices == image_index][0].item()
        actual_score = actual.scores[actual.image_indices == image_index][0].item()
        assert actual_score == pytest.approx(expected_score, rel=0.25)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scale_model_forward_of_batch_equals_cpu_forward_of_each_image(stored_archive, images, device):
    model = saving.load_model(stored_archive / "scalenet")
    expected = torch.cat([model([image / 255]) for image in images])

    with autocast_on_gpu(torch.device(device)):
        actual = model.to(device)([image.to(device) for image in images])

    torch.testing.assert_close(actual.cpu(), expected, atol=0, rtol=1e-3 if device == "cpu" else 0.05)
