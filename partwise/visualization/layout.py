"""Elements that the explanation figures of detectors and categorizers share. All lengths are in pixels."""

from collections.abc import Iterable, Mapping, Sequence

from PIL import ImageDraw

from partwise.visualization.text import draw_text, get_palette_color

MARGIN = 20
HEADER_HEIGHT = 64
LINE_HEIGHT = 26
BADGE_SIZE = 20
GRAY = (95, 95, 95)


def draw_badge(draw: ImageDraw.ImageDraw, left: float, top: float, cue_index: int) -> None:
    """Draw a square in the cue's color with its 1-based number."""
    draw.rectangle((left, top, left + BADGE_SIZE, top + BADGE_SIZE), fill=get_palette_color(cue_index))
    center = (left + BADGE_SIZE / 2, top + BADGE_SIZE / 2)
    draw_text(draw, center, str(cue_index + 1), 14, "mm", color="white", bold=True)


def draw_badges(draw: ImageDraw.ImageDraw, corners: Iterable[Sequence[float]]) -> None:
    """Draw a badge at each top left corner, shifted right until it overlaps no earlier badge."""
    spacing = BADGE_SIZE + 1
    used_corners: list[tuple[float, float]] = []
    for cue_index, (left, top) in enumerate(corners):
        while any(abs(left - x) < spacing and abs(top - y) < spacing for x, y in used_corners):
            left += spacing
        used_corners.append((left, top))
        draw_badge(draw, left, top, cue_index)


def get_score_summary_height(other_terms: Mapping[str, float]) -> int:
    return (len(other_terms) + 1) * LINE_HEIGHT + 10


def draw_score_summary(
    draw: ImageDraw.ImageDraw, left: int, right: int, top: int, other_terms: Mapping[str, float], score: float
) -> None:
    """Draw one line for each of `other_terms`, a horizontal rule, and the total `score`."""
    y = top
    for name, value in other_terms.items():
        y += LINE_HEIGHT
        draw_text(draw, (left, y - 6), name.replace("_", " ").capitalize(), 16, "ls", color=GRAY)
        draw_text(draw, (right, y - 6), f"{value:+.2f}", 18, "rs", color=GRAY)
    draw.line((left, y + 4, right, y + 4), fill="black")
    baseline = y + LINE_HEIGHT + 2
    draw_text(draw, (left, baseline), "Score", 18, "ls", bold=True)
    draw_text(draw, (right, baseline), f"{score:+.2f}", 18, "rs", bold=True)
