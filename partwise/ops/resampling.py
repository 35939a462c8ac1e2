"""Pillow's resizing as two matrix products, so that a network can crop a window that it has just predicted."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from partwise.runtime.precision import autocast_to

Filter = Callable[[Tensor], Tensor]
CPU_BLOCK_SIZE = 32


def bilinear(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def bicubic(distance: Tensor) -> Tensor:
    inner_lobe = (1.5 * distance - 2.5) * distance.square() + 1
    outer_lobe = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return inner_lobe.where(distance < 1, outer_lobe * (distance < 2))


def get_image_boxes(images: Sequence[Tensor]) -> Tensor:
    """Return the (B, 4) boxes that span (3, H, W) `images`."""
    boxes = [[0.0, 0.0, image.shape[2], image.shape[1]] for image in images]
    return torch.tensor(boxes, dtype=torch.float32).to(images[0].device, non_blocking=True)


def _compute_weights(intervals: Tensor, lengths: Tensor, max_length: int, output_length: int, kernel: Filter) -> Tensor:
    """Return the (N, output_length, max_length) weights that resample one axis.

    The part of an interval that lies inside its image is stretched to whole output pixels, as `CropTransform` does.
    The remaining output pixels have zero weights.

    Args:
        intervals: (N, 2) start and end of each window, in input pixels.
        lengths: (N, 1) length of each image along the axis.
        max_length: The greatest of `lengths`.
        output_length: The number of output pixels.
        kernel: The filter.
    """
    start = intervals[:, :1]
    step = (intervals[:, 1:] - start) / output_length
    output_bounds = ((intervals.clamp_min(0).minimum(lengths) - start) / step).round()
    input_bounds = (start + step * output_bounds).clamp_min(0).minimum(lengths)
    output_start, output_end = output_bounds.split(1, dim=1)
    input_start, input_end = input_bounds.split(1, dim=1)
    step = (input_end - input_start) / (output_end - output_start).clamp_min(1)

    output_positions = torch.arange(output_length, device=intervals.device)
    input_centers = torch.arange(max_length, device=intervals.device) + 0.5
    sample_centers = input_start + step * (output_positions - output_start + 0.5)
    distances = (input_centers - sample_centers[..., None]).abs() / step.clamp_min(1)[..., None]
    weights = kernel(distances) * (input_centers < lengths)[:, None]
    is_inside = (output_positions >= output_start) & (output_positions < output_end)
    return weights * (is_inside / weights.sum(dim=2).clamp_min(1e-6))[..., None]


def _apply_weights(weights: Tensor, pixels: Tensor) -> Tensor:
    """Return `weights @ pixels` for banded (M, L) `weights` and (L, N) `pixels`."""
    if not weights.is_cpu or torch.compiler.is_exporting():
        return weights @ pixels
    # On a CPU, skipping the zeros outside the band is several times faster.
    blocks = []
    for block_weights in weights.split(CPU_BLOCK_SIZE):
        used_indices = block_weights.any(dim=0).nonzero()[:, 0].tolist() or [0]
        band = slice(used_indices[0], used_indices[-1] + 1)
        blocks.append(block_weights[:, band] @ pixels[band])
    return torch.cat(blocks)


def crop_and_resize(
    images: Sequence[Tensor],
    size: tuple[int, int],
    windows: Tensor | None = None,
    kernel: Filter = bilinear,
    fill_color: Sequence[int] = (0, 0, 0),
) -> Tensor:
    """Return (N, 3, height, width) uint8 crops, one from each image.

    Args:
        images: N uint8 tensors of shape (3, H, W). An image may occur several times.
        size: The width and height of the crops.
        windows: (N, 4) `xyxy` regions to crop. By default, the whole images.
        kernel: The filter.
        fill_color: The RGB value of regions outside an image.
    """
    image_boxes = get_image_boxes(images)
    windows = image_boxes if windows is None else windows
    max_width = max(image.shape[2] for image in images)
    max_height = max(image.shape[1] for image in images)
    with autocast_to(torch.float32, image_boxes.device):
        column_weights = _compute_weights(windows[:, 0::2], image_boxes[:, 2:3], max_width, size[0], kernel)
        row_weights = _compute_weights(windows[:, 1::2], image_boxes[:, 3:4], max_height, size[1], kernel)
        crops = []
        for crop_index, image in enumerate(images):
            _, height, width = image.shape
            pixels = image.to(torch.float32, memory_format=torch.contiguous_format).view(3 * height, width)
            pixels = _apply_weights(column_weights[crop_index, :, :width], pixels.T)  # (width, 3 H)
            pixels = pixels.round_().clamp_(0, 255).view(size[0] * 3, height)  # Pillow also rounds between its passes.
            crops.append(_apply_weights(row_weights[crop_index, :, :height], pixels.T).view(size[1], size[0], 3))

        is_outside = 1 - row_weights.sum(dim=2)[:, :, None, None] * column_weights.sum(dim=2)[:, None, :, None]
        fill = torch.tensor(fill_color).to(image_boxes.device, non_blocking=True)
        return (torch.stack(crops) + is_outside * fill).round().clamp(0, 255).to(torch.uint8).permute(0, 3, 1, 2)
