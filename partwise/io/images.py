"""Finding and decoding image files. All decoding goes through this module, so that every reader agrees."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from partwise.errors import InputError, wrap_read_errors
from partwise.io.bit_depth import convert_to_8_bits, has_16_bit_color, select_low_bytes
from partwise.io.files import compute_file_hash, list_files, read_json

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".gif", ".tif", ".tiff", ".webp",
    ".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx", ".tga", ".pcx",
    ".qoi", ".sgi", ".ras",
}  # fmt: skip
# Appended to the complete file name, so that the visualizations of a.png and a.jpg do not collide.
VISUALIZATION_SUFFIX = ".parts.jpg"
EXIF_ORIENTATIONS = range(1, 9)
AXIS_SWAPPING_EXIF_ORIENTATIONS = (5, 6, 7, 8)
THUMBNAIL_SIZE = 32
MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's default is below the resolution of some phone cameras.

Size = tuple[int, int]  # width, height


class ImageGeometry(NamedTuple):
    """An image's width and height after applying its EXIF `orientation`, which is from 1 to 8."""

    size: Size
    orientation: int

    @property
    def stored_size(self) -> Size:
        """The width and height before applying the orientation."""
        return self.size[::-1] if self.orientation in AXIS_SWAPPING_EXIF_ORIENTATIONS else self.size


class ImageInfo(NamedTuple):
    """Metadata of an image file.

    Attributes:
        size: Width and height after applying the EXIF orientation.
        orientation: That orientation.
        digest: SHA-256 of the file.
        thumbnail: `THUMBNAIL_SIZE` x `THUMBNAIL_SIZE` gray pixels, with or without the orientation, for finding copies.
    """

    size: Size
    orientation: int
    digest: str
    thumbnail: bytes

    @property
    def geometry(self) -> ImageGeometry:
        return ImageGeometry(self.size, self.orientation)


def find_images(root: Path) -> list[Path]:
    """Return the sorted paths below `root` that have one of the `IMAGE_SUFFIXES`."""
    return [path for path in list_files(root) if path.suffix.lower() in IMAGE_SUFFIXES]


@cache
def _register_heif_plugin() -> None:
    import pillow_heif  # Commands that open no image do not load its codecs.

    pillow_heif.register_heif_opener()


def _get_image_source(path: Path) -> Path | io.BytesIO:
    """Return `path`, or the image that is embedded in it if it is a LabelMe file."""
    if path.suffix.lower() != ".json":
        return path
    return io.BytesIO(base64.b64decode(read_json(path)["imageData"]))


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image lazily, in its stored mode. Exceptions in the block become an `InputError` that names `path`."""
    _register_heif_plugin()
    with wrap_read_errors(path, "image"):
        if path.stat().st_size == 0:
            raise InputError(f"{path}: the file is empty")
        try:
            with Image.open(_get_image_source(path)) as image:
                if image.width * image.height > MAX_PIXELS:  # Pillow only warns, up to twice its limit.
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError:
            raise InputError(f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels") from None
        except UnidentifiedImageError:
            raise InputError(f"{path}: damaged, or in an unsupported format; save it as JPEG or PNG") from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, compositing transparent pixels over white. An RGB image is returned without a copy."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save them with 8 or 16 bits")
    if image.mode.startswith("I"):  # convert() would clip 16-bit values instead of scaling them.
        image = Image.fromarray(convert_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_oriented_rgb(image: Image.Image) -> Image.Image:
    """Return an 8-bit RGB copy of `image` with its EXIF orientation applied."""
    return _convert_to_rgb(ImageOps.exif_transpose(image))


def rescale_image(image: Image.Image, scale_factor: float) -> Image.Image:
    """Return a resized copy. It is first reduced by an integer factor, which is fast but suits only visualization."""
    width = max(1, round(image.width * scale_factor))
    height = max(1, round(image.height * scale_factor))
    return image.resize((width, height), reducing_gap=1)


def _read_16_bit_color(path: Path, high_bytes: Image.Image) -> Image.Image:
    """Return the 8-bit image for the file at `path`, of which Pillow has decoded and transposed the `high_bytes`."""
    with open_image(path) as low_bytes:
        select_low_bytes(low_bytes)
        ImageOps.exif_transpose(low_bytes, in_place=True)
        pixels = np.asarray(high_bytes, np.uint16) * 256 + np.asarray(low_bytes)
    image = Image.fromarray(convert_to_8_bits(pixels[..., :3]))
    if high_bytes.mode == "RGBA":
        image.putalpha(high_bytes.getchannel("A"))
    return image


def read_image(path: Path) -> Image.Image:
    """Decode a file to 8-bit RGB with its EXIF orientation applied."""
    with open_image(path) as image:
        is_16_bit_color = has_16_bit_color(image)
        ImageOps.exif_transpose(image, in_place=True)  # A copy would add a third to the time.
        return _convert_to_rgb(_read_16_bit_color(path, image) if is_16_bit_color else image)


def _get_geometry(image: Image.Image) -> ImageGeometry:
    size = image.size
    # The HEIF plugin resets the tag, since its decoder applies the orientation.
    is_heif = image.format == "HEIF"
    tag_value = image.info.get("original_orientation") if is_heif else image.getexif().get(ExifTags.Base.Orientation)
    orientation = int(tag_value) if tag_value and tag_value in EXIF_ORIENTATIONS else 1
    is_size_transposed = is_heif or image.format == "TIFF"
    if orientation in AXIS_SWAPPING_EXIF_ORIENTATIONS and not is_size_transposed:
        size = size[::-1]
    return ImageGeometry(size, orientation)


def read_image_geometry(path: Path) -> ImageGeometry:
    """Return the size and orientation of an image, without checking its pixels."""
    with open_image(path) as image:
        return _get_geometry(image)


def _create_thumbnail(image: Image.Image) -> bytes:
    # A JPEG is decoded at reduced resolution, but still to its end. The draft of a HEIF file is a separate image.
    draft = None if image.format == "HEIF" else image.draft(None, (2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE))
    source_box = draft[1] if draft else None  # The draft's size is rounded up.
    gray_image = _convert_to_rgb(image).convert("L")
    return gray_image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, source_box).tobytes()


def inspect_image(path: Path) -> ImageInfo:
    """Check that the whole file can be decoded, and return its metadata."""
    with open_image(path) as image:
        is_16_bit_color = has_16_bit_color(image)
        geometry = _get_geometry(image)
        thumbnail = _create_thumbnail(read_image(path) if is_16_bit_color else image)
    return ImageInfo(geometry.size, geometry.orientation, compute_file_hash(path), thumbnail)
