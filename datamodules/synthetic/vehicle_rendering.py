"""Rendering of one synthetic vehicle in a cluttered street, with the boxes of its parts.

The order of the random draws defines the images. Increment `RENDERER_VERSION` after changing it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.transforms.textures import generate_texture

Color = tuple[int, ...]

SPRITE_HEIGHT_PIXELS = 200
SPRITE_MARGIN_PIXELS = 4
GLASS_COLOR = (150, 195, 220)
TIRE_COLOR = (28, 28, 30)
HUB_COLOR = (190, 190, 195)
TRIM_COLOR = (45, 45, 50)
HEADLIGHT_COLOR = (255, 238, 150)
TAIL_LIGHT_COLOR = (215, 30, 30)
SKY_COLOR = (175, 205, 230)
WALL_COLOR = (150, 140, 130)
ROAD_COLOR = (105, 105, 105)


class BodyStyle(NamedTuple):
    """The side view of a vehicle that faces right. An x is a fraction of its length, and a y of its height.

    Attributes:
        name: The category.
        aspect_ratio: Its length divided by its height.
        beltline_y: The lower edge of the windows.
        cabin_xs: The rear base, rear top, front top and front base of the cabin.
        axle_xs: The rear axle and the front axle.
        wheel_radius: A fraction of its height.
    """

    name: str
    aspect_ratio: float
    beltline_y: float
    cabin_xs: tuple[float, float, float, float]
    axle_xs: tuple[float, float]
    wheel_radius: float


BODY_STYLES = (
    BodyStyle("saloon", 2.6, 0.42, (0.12, 0.27, 0.58, 0.75), (0.20, 0.80), 0.22),
    BodyStyle("hatchback", 2.1, 0.45, (0.02, 0.12, 0.58, 0.77), (0.19, 0.80), 0.21),
    BodyStyle("van", 1.9, 0.44, (0.00, 0.02, 0.70, 0.86), (0.20, 0.80), 0.18),
    BodyStyle("pickup", 2.4, 0.42, (0.36, 0.38, 0.64, 0.78), (0.20, 0.82), 0.22),
)


class Rendering(NamedTuple):
    """An RGB `image`, the vehicle's (H, W) `mask`, the (4,) box of each of its `parts`, and its `body` style's name."""

    image: Image.Image
    mask: NDArray[np.bool_]
    parts: dict[str, Boxes]
    body: str


def _sample_color(rng: np.random.Generator, mean_color: Color | None = None) -> Color:
    """Return a color near `mean_color`, or a uniformly random one."""
    channels = rng.uniform(30, 230, 3) if mean_color is None else mean_color + rng.normal(0, 12, 3)
    return tuple(channels.clip(0, 255).astype(int).tolist())


def _draw_wheel(
    draw: ImageDraw.ImageDraw, rng: np.random.Generator, center: NDArray[np.float64], radius: float
) -> None:
    draw.circle(center.tolist(), radius, _sample_color(rng, TIRE_COLOR))
    draw.circle(center.tolist(), 0.6 * radius, _sample_color(rng, HUB_COLOR))
    spoke_count = rng.integers(4, 8)
    spoke_angles = np.linspace(0, 2 * np.pi, spoke_count, endpoint=False) + rng.uniform(0, 1)
    for angle in spoke_angles:
        spoke_end = center + 0.55 * radius * np.array([np.cos(angle), np.sin(angle)])
        draw.line([*center, *spoke_end], TRIM_COLOR, width=int(radius / 9))


def _render_sprite(rng: np.random.Generator, style: BodyStyle) -> tuple[Image.Image, dict[str, Boxes]]:
    """Return an RGBA image of a vehicle and its part boxes. Only context distinguishes the two wheels."""
    proportions = np.array([style.aspect_ratio, style.beltline_y, style.wheel_radius])
    aspect_ratio, beltline_y, wheel_radius = proportions * rng.uniform(0.9, 1.1, 3)
    rear_base_x, rear_top_x, front_top_x, front_base_x = (style.cabin_xs + rng.normal(0, 0.012, 4)).clip(0, 1)
    vehicle_size = np.array([aspect_ratio, 1]) * SPRITE_HEIGHT_PIXELS
    sprite = Image.new("RGBA", tuple((vehicle_size + 2 * SPRITE_MARGIN_PIXELS).astype(int).tolist()))
    draw = ImageDraw.Draw(sprite)

    def to_pixels(*points: tuple[float, float]) -> list[float]:
        return list((np.array(points) * vehicle_size + SPRITE_MARGIN_PIXELS).ravel())

    pillar_x = rear_top_x + 0.3 * (front_top_x - rear_top_x) if rear_top_x < 0.3 else rear_top_x + 0.02
    door_x = max(pillar_x, front_base_x - 0.3)
    sill_y = 1 - 0.8 * wheel_radius
    window_top_y = 0.07
    window_bottom_y = beltline_y - 0.02
    part_boxes = {
        "door": to_pixels((door_x, beltline_y + 0.02), (front_base_x - 0.06, sill_y - 0.05)),
        "window": to_pixels((door_x, window_top_y), (front_base_x - 0.04, window_bottom_y)),
        "headlight": to_pixels((0.9, beltline_y + 0.04), (1, beltline_y + 0.2)),
        "tail light": to_pixels((0, beltline_y + 0.02), (0.07, beltline_y + 0.24)),
    }

    paint_color = _sample_color(rng)
    cabin = to_pixels((rear_base_x, beltline_y), (rear_top_x, 0), (front_top_x, 0), (front_base_x, beltline_y))
    draw.polygon(cabin, paint_color)
    draw.rounded_rectangle(to_pixels((0, beltline_y - 0.01), (1, sill_y)), rng.uniform(6, 28), paint_color)

    glass_color = _sample_color(rng, GLASS_COLOR if rng.random() < 0.6 else TRIM_COLOR)
    front_window = to_pixels(
        (door_x, window_bottom_y),
        (door_x, window_top_y),
        (front_top_x - 0.01, window_top_y),
        (front_base_x - 0.04, window_bottom_y),
    )
    draw.polygon(front_window, glass_color)
    if door_x - rear_top_x > 0.08:
        rear_window = to_pixels(
            (rear_base_x + 0.05, window_bottom_y),
            (rear_top_x + 0.02, window_top_y),
            (door_x - 0.025, window_top_y),
            (door_x - 0.025, window_bottom_y),
        )
        draw.polygon(rear_window, glass_color)

    door_handle = to_pixels((door_x + 0.02, beltline_y + 0.08), (door_x + 0.07, beltline_y + 0.11))
    draw.rounded_rectangle(part_boxes["door"], 8, _sample_color(rng, paint_color), TRIM_COLOR, width=3)
    draw.rounded_rectangle(door_handle, 3, _sample_color(rng, HUB_COLOR), TRIM_COLOR)
    draw.ellipse(part_boxes["headlight"], _sample_color(rng, HEADLIGHT_COLOR), TRIM_COLOR, width=2)
    draw.rounded_rectangle(part_boxes["tail light"], 6, _sample_color(rng, TAIL_LIGHT_COLOR), TRIM_COLOR, width=2)

    axle_xs = style.axle_xs + rng.normal(0, 0.012, 2)
    wheel_radius_pixels = wheel_radius * SPRITE_HEIGHT_PIXELS
    for name, axle_x in zip(("rear wheel", "front wheel"), axle_xs, strict=True):
        center = np.array(to_pixels((axle_x, 1 - wheel_radius)))
        _draw_wheel(draw, rng, center, wheel_radius_pixels)
        part_boxes[name] = list(box_ops.from_centers(center, 2 * wheel_radius_pixels))
    return sprite, {name: np.array(box) for name, box in part_boxes.items()}


def _draw_house(draw: ImageDraw.ImageDraw, rng: np.random.Generator, image_width: int, ground_y: float) -> None:
    left = rng.uniform(-40, image_width)
    top = rng.uniform(0, 0.8) * ground_y
    right = left + rng.uniform(40, 130)
    wall_color = _sample_color(rng, WALL_COLOR if rng.random() < 0.6 else None)
    draw.rectangle((left, top, right, ground_y), wall_color)
    glass_color = _sample_color(rng, GLASS_COLOR)
    for x in np.arange(left + 8, right - 20, 26):
        for y in np.arange(top + 10, ground_y - 24, 34):
            draw.rectangle((x, y, x + 14, y + 20), glass_color)


def _draw_street_lamp(draw: ImageDraw.ImageDraw, rng: np.random.Generator, image_width: int, ground_y: float) -> None:
    x, y = rng.uniform(0, (image_width, ground_y))
    draw.line((x, y, x, ground_y), TRIM_COLOR, width=3)
    mean_color = (HEADLIGHT_COLOR, TAIL_LIGHT_COLOR)[rng.integers(2)]
    draw.ellipse((x - 11, y - 8, x + 11, y + 8), _sample_color(rng, mean_color), TRIM_COLOR)


def _render_street(rng: np.random.Generator, size: Size, ground_y: float) -> Image.Image:
    """Return a background of houses and a road, with loose wheels and lamps as distractors."""
    width, height = size
    image = Image.blend(generate_texture(rng, size), Image.new("RGB", size, SKY_COLOR), 0.75)
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(3, 9)):
        _draw_house(draw, rng, width, ground_y)

    road_texture = generate_texture(rng, size)
    road = Image.blend(road_texture, Image.new("RGB", size, _sample_color(rng, ROAD_COLOR)), 0.85)
    image.paste(road.crop((0, int(ground_y), width, height)), (0, int(ground_y)))
    for _ in range(rng.integers(0, 3)):
        _draw_wheel(draw, rng, center=rng.uniform((0, ground_y), size), radius=rng.uniform(12, 28))
    for _ in range(rng.integers(0, 4)):
        _draw_street_lamp(draw, rng, width, ground_y)
    return image


def _apply_camera_effects(rng: np.random.Generator, image: Image.Image) -> Image.Image:
    """Return `image` with random blur, brightness and noise."""
    blurred_image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.9)))
    pixels = np.asarray(blurred_image) * rng.uniform(0.7, 1.1)
    noise = rng.normal(0, rng.uniform(1, 6), pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def render_vehicle(rng: np.random.Generator) -> Rendering:
    """Render a vehicle with random body style, color, direction, scale, position, lighting and image size."""
    style = BODY_STYLES[rng.integers(len(BODY_STYLES))]
    sprite, part_boxes = _render_sprite(rng, style)
    if rng.random() < 0.5:
        sprite = sprite.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        part_boxes = {name: box_ops.flip_boxes(box, sprite.width) for name, box in part_boxes.items()}

    width = int(rng.integers(420, 540))
    height = int(rng.integers(280, 360))
    scale = rng.uniform(0.58, 0.95) * min(width / sprite.width, height / sprite.height)
    sprite = sprite.resize((round(sprite.width * scale), round(sprite.height * scale)), Image.Resampling.LANCZOS)
    max_offset = np.array([width, height]) - sprite.size
    left, top = (rng.uniform((0, 0.3), 1) * max_offset).astype(int).tolist()

    ground_y = top + rng.uniform(0.4, 0.85) * sprite.height
    image = _render_street(rng, (width, height), ground_y)
    image.paste(sprite, (left, top), sprite)
    alpha = Image.new("L", (width, height))
    alpha.paste(sprite.getchannel("A"), (left, top))
    image_boxes = {name: box * scale + (left, top, left, top) for name, box in part_boxes.items()}
    return Rendering(_apply_camera_effects(rng, image), np.asarray(alpha) >= 128, image_boxes, style.name)
