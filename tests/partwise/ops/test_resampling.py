import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from partwise.ops.resampling import bicubic, crop_and_resize
from partwise.transforms.crop import FILL_COLOR, CropTransform

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = [(20, 30), (150, 100)]
WINDOWS = [(0, 0, 64, 48), (5.5, 3.25, 40, 47), (-16.4, 0, 70.7, 60.2)]


def make_white_noise_image(width=64, height=48):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def assert_pixels_close(actual, expected_image):
    torch.testing.assert_close(actual.cpu().int(), pil_to_tensor(expected_image).int(), atol=2, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", SIZES)
def test_crop_and_resize_matches_crop_transform_for_images_of_different_sizes(size, device):
    images = [make_white_noise_image(), make_white_noise_image(41, 70), make_white_noise_image()]
    tensors = [pil_to_tensor(image).to(device) for image in images]

    with torch.autocast(device, torch.bfloat16):
        crops = crop_and_resize(tensors, size, torch.tensor(WINDOWS, device=device), fill_color=FILL_COLOR)

    assert crops.dtype == torch.uint8
    for crop, image, window in zip(crops, images, WINDOWS, strict=True):
        assert_pixels_close(crop, CropTransform(window, size).render(image))


@pytest.mark.parametrize("size", SIZES)
def test_crop_and_resize_matches_pillow_bicubic(size):
    image = make_white_noise_image()
    [crop] = crop_and_resize([pil_to_tensor(image)], size, kernel=bicubic)
    assert_pixels_close(crop, image.resize(size, Image.Resampling.BICUBIC))


def test_crop_and_resize_fills_window_outside_image():
    window = torch.tensor([[100.0, 100, 140, 130]])
    [crop] = crop_and_resize([pil_to_tensor(make_white_noise_image())], (8, 6), window, fill_color=FILL_COLOR)
    assert_pixels_close(crop, Image.new("RGB", (8, 6), FILL_COLOR))
