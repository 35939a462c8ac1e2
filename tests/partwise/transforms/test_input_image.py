import pytest
from PIL import Image

from partwise.transforms.input_image import prepare_input_image


@pytest.mark.parametrize(
    ("size", "expected_reduction", "expected_shape"),
    [
        ((1, 1), 1, (3, 1, 1)),
        ((399, 100), 1, (3, 100, 399)),
        ((401, 100), 2, (3, 50, 201)),
        ((20_000, 1), 3, (3, 1, 6667)),
    ],
)
def test_prepare_input_image_limits_area_and_side(size, expected_reduction, expected_shape):
    tensor, scale = prepare_input_image(Image.new("RGB", size), max_pixels=10_000)
    assert tensor.shape == expected_shape
    assert scale == (size, expected_reduction)
