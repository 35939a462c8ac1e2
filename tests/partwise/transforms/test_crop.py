import numpy as np
import pytest
from PIL import Image

from partwise.transforms.crop import FILL_COLOR, MAX_PIXELS, CropTransform


def test_crop_transform_fills_regions_outside_image():
    pixels = np.asarray(CropTransform((-10, 0, 30, 20), (80, 40)).render(Image.new("RGB", (20, 20), "red")))
    assert (pixels[:, 20:60] == (255, 0, 0)).all()
    assert (pixels[:, :20] == FILL_COLOR).all()
    assert (pixels[:, 60:] == FILL_COLOR).all()


def test_crop_transform_maps_boxes_through_letterbox_and_flip():
    transform = CropTransform((10, 20, 50, 40), (80, 40), letterbox_size=100, flip=True)
    output_box = transform.to_output_coordinates(np.array([10.0, 20, 20, 30]))
    np.testing.assert_allclose(output_box, [70, 30, 90, 50])
    np.testing.assert_allclose(transform.to_image_coordinates(output_box), [10, 20, 20, 30])


@pytest.mark.parametrize("arguments", [{}, {"letterbox_size": 224, "flip": True}])
def test_crop_transform_maps_boxes_like_pixels(arguments):
    crop = CropTransform((10, 5, 90, 65), (160, 90), **arguments)
    image = Image.new("RGB", (100, 80))
    image.paste("white", (20, 15, 40, 35))
    box = np.array([20.0, 15, 40, 35])

    white_mask = crop.render(image).convert("L").point(lambda value: 255 if value > 127 else 0)

    np.testing.assert_allclose(crop.to_output_coordinates(box), white_mask.getbbox(), atol=0.5)
    np.testing.assert_allclose(crop.to_image_coordinates(crop.to_output_coordinates(box)), box)


def test_crop_transform_from_scale_limits_output_pixels():
    crop = CropTransform.from_scale(np.array([0.0, 0, 4000, 3000]), scale=50, stride=16)

    assert np.prod(crop.size) < 1.02 * MAX_PIXELS
