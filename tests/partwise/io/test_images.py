import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from partwise import InputError
from partwise.io.images import find_images, inspect_image, read_image
from tests.helpers import make_noise_image, save_image


def compute_mean_absolute_error(actual_image, expected_image):
    return np.abs(np.asarray(actual_image, float) - np.asarray(expected_image, float)).mean()


def test_read_image_decodes_all_formats_to_same_pixels(edge_case_dataset):
    image_directory = edge_case_dataset / "photos"
    reference_image = read_image(image_directory / "clean.png")
    paths = find_images(image_directory)

    assert len(paths) == 18  # The directory also has five files that must be ignored.
    for path in paths:
        expected = reference_image.convert("L").convert("RGB") if "grey" in path.name else reference_image
        assert inspect_image(path).size == expected.size, path.name
        assert compute_mean_absolute_error(read_image(path), expected) < 4, path.name


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp"])
def test_read_and_inspect_image_apply_exif_orientation(tmp_path, suffix):
    expected = make_noise_image(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / f"rotated{suffix}"
    expected.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)

    assert inspect_image(path).size == expected.size
    assert compute_mean_absolute_error(read_image(path), expected) < 8


def test_read_image_scales_16_bit_values(tmp_path):
    path = tmp_path / "image.png"
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(path)
    assert read_image(path).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_and_inspect_image_apply_heic_orientation_once(tmp_path, orientation):
    image = make_noise_image(0, (96, 64))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    path = tmp_path / "photo.HEIC"
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(path, quality=90, exif=image.getexif().tobytes())
    expected = ImageOps.exif_transpose(image)

    assert find_images(tmp_path) == [path]
    assert inspect_image(path).geometry == (expected.size, orientation)
    assert compute_mean_absolute_error(read_image(path), expected) < 8


@pytest.mark.parametrize("suffix", [".ppm", ".pnm", ".tga", ".jp2", ".qoi"])
def test_find_and_read_image_accept_other_pillow_formats(tmp_path, suffix):
    expected = make_noise_image(0)
    expected.save(tmp_path / f"image{suffix}")

    [path] = find_images(tmp_path)

    assert compute_mean_absolute_error(read_image(path), expected) == 0


@pytest.mark.parametrize(
    ("file_name", "channel_count"), [("a.png", 1), ("a.tiff", 1), ("a.pgm", 1), ("a.png", 3), ("a.tiff", 3)]
)
@pytest.mark.parametrize(("offset", "step"), [(7850, 1), (0, 16), (0, 257)])
def test_read_image_stretches_narrow_16_bit_range(tmp_path, file_name, channel_count, offset, step):
    expected = np.arange(256).reshape(16, 16).repeat(2, axis=0).repeat(2, axis=1)
    pixels = np.dstack([offset + step * expected] * channel_count).astype(np.uint16)
    cv2.imwrite(tmp_path / file_name, pixels)

    np.testing.assert_array_equal(read_image(tmp_path / file_name).getchannel("G"), expected)


def test_read_image_disregards_dead_and_hot_pixels_in_16_bit_range(tmp_path):
    pixels = np.full((8, 8), 7850, np.uint16)
    pixels[:4] = 8050
    pixels[0, 0] = 0
    pixels[7, 7] = 65535
    Image.fromarray(pixels).save(tmp_path / "image.png")

    image = read_image(tmp_path / "image.png")

    assert (image.getpixel((3, 1)), image.getpixel((3, 6))) == ((255, 255, 255), (0, 0, 0))


def test_read_image_composites_transparency_over_white(tmp_path):
    path = tmp_path / "image.png"
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(path)
    assert read_image(path).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("read_file", [read_image, inspect_image])
@pytest.mark.parametrize(("byte_count", "message"), [(0, "empty"), (2, "damaged"), (-1000, "truncated")])
def test_image_readers_report_path_and_cause_of_truncated_file(tmp_path, read_file, byte_count, message):
    path = tmp_path / "image.jpg"
    make_noise_image(0, (320, 240)).save(path)
    path.write_bytes(path.read_bytes()[:byte_count])

    with pytest.raises(InputError, match=f"image.jpg.*{message}"):
        read_file(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side_pixels", [17_000, 60_000])
def test_read_image_rejects_oversized_image_by_header(tmp_path, side_pixels):
    path = save_image(tmp_path / "oversized.png")
    content = path.read_bytes()
    header_chunk = b"IHDR" + struct.pack(">II", side_pixels, side_pixels) + content[24:29]
    checksum = struct.pack(">I", zlib.crc32(header_chunk))
    path.write_bytes(content[:12] + header_chunk + checksum + content[33:])

    with pytest.raises(InputError, match="250 megapixels"):
        read_image(path)


def test_find_images_follows_symlinks_except_cycles(tmp_path):
    root = tmp_path / "root"
    link_target = tmp_path / "target"
    root.mkdir()
    save_image(link_target / "a.png")
    (root / "link").symlink_to(link_target)
    (link_target / "cycle").symlink_to(root)

    assert find_images(root) == [root / "link" / "a.png"]
