"""The features of the paper's HOG experiments: HOG for each region, and a Fisher vector of HOG for the image."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from partwise.categorization.representation.extractors import CropFeatureExtractor
from partwise.categorization.representation.fisher import FisherVector
from partwise.categorization.representation.resizing import resize_pil_image
from partwise.features.cache import CacheEntry, compute_cache_key
from partwise.ops.boxes import Boxes
from partwise.scenes import InMemoryImage

CELL_PIXELS = 8
CROP_PIXELS = 64
NUM_ORIENTATIONS = 18
NUM_CHANNELS = 31
MAX_BIN_VALUE = 0.2
CROP_BATCH_SIZE = 128

DESCRIPTOR_DIM = 4 * NUM_CHANNELS  # A descriptor is a patch of 2 x 2 cells.
PYRAMID_SIDES_PIXELS = (160, 226, 320)  # The square root of the image's area at each level
MAX_SIDE_CELLS = 128
MAX_FIT_DESCRIPTORS = 50_000


def _split_into_cells(values: Tensor) -> Tensor:
    """Reshape (B, 1, H, W) values to (B, H / 8, W / 8, 64)."""
    return values[:, 0].unfold(1, CELL_PIXELS, CELL_PIXELS).unfold(2, CELL_PIXELS, CELL_PIXELS).flatten(3)


def _compute_orientation_histograms(pixels: Tensor) -> Tensor:
    """Return each cell's (B, h, w, 18) histogram of signed gradient orientations, weighted by magnitude."""
    padded = F.pad(pixels.float(), (1, 1, 1, 1), "replicate")
    x_gradients = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    y_gradients = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    squared_magnitudes, strongest_channels = (x_gradients.square() + y_gradients.square()).max(dim=1, keepdim=True)
    angles = torch.atan2(y_gradients.gather(1, strongest_channels), x_gradients.gather(1, strongest_channels))

    magnitudes = _split_into_cells(squared_magnitudes.sqrt())
    bin_positions = _split_into_cells(angles * (NUM_ORIENTATIONS / 2 / math.pi))
    lower_bins = bin_positions.floor().long()
    upper_fractions = bin_positions - bin_positions.floor()
    histograms = magnitudes.new_zeros(*magnitudes.shape[:3], NUM_ORIENTATIONS)
    histograms.scatter_add_(3, lower_bins % NUM_ORIENTATIONS, magnitudes * (1 - upper_fractions))
    histograms.scatter_add_(3, (lower_bins + 1) % NUM_ORIENTATIONS, magnitudes * upper_fractions)
    return histograms


def compute_hog(pixels: Tensor) -> Tensor:
    """Return the (B, H / 8, W / 8, 31) HOG features of (B, 3, H, W) pixels (Felzenszwalb et al., 2010).

    The channels are 18 signed orientations, 9 unsigned ones, and the gradient energy under 4 block normalizations.
    """
    signed_histograms = _compute_orientation_histograms(pixels)
    first_half, second_half = signed_histograms.chunk(2, dim=3)
    unsigned_histograms = first_half + second_half

    cell_energies = F.pad(unsigned_histograms.square().sum(dim=3)[:, None], (1, 1, 1, 1), "replicate")
    block_energies = F.avg_pool2d(cell_energies, kernel_size=2, stride=1, divisor_override=1)[:, 0]
    block_scales = (block_energies + 1).rsqrt()
    cell_scales = block_scales.unfold(1, 2, 1).unfold(2, 2, 1).flatten(3)  # Each cell belongs to four blocks.

    histograms = torch.cat([signed_histograms, unsigned_histograms], dim=3)
    normalized = (histograms[..., None, :] * cell_scales[..., None]).clamp_max(MAX_BIN_VALUE)  # (B, h, w, 4, 27)
    orientation_features = normalized.sum(dim=3) / 2
    energy_features = normalized[..., :NUM_ORIENTATIONS].sum(dim=4) / math.sqrt(NUM_ORIENTATIONS)
    return torch.cat([orientation_features, energy_features], dim=3)


class HOGExtractor(CropFeatureExtractor):
    """Warps each region to 8 x 8 cells. The Fisher vector encodes all patches of 2 x 2 cells at three scales."""

    max_fit_images = 500

    def __init__(self) -> None:
        super().__init__()
        self.fisher = FisherVector(DESCRIPTOR_DIM)
        self.feature_dim = NUM_CHANNELS * (CROP_PIXELS // CELL_PIXELS) ** 2
        self.global_feature_dim = self.fisher.output_dim

    @property
    def cache_key(self) -> str:
        return compute_cache_key("hog", *(buffer.cpu().numpy().tobytes() for buffer in self.fisher.buffers()))

    def _compute_descriptors(self, image: Image.Image) -> Tensor:
        """Return the (M, DESCRIPTOR_DIM) patches of all pyramid levels."""
        descriptors = []
        for side_pixels in PYRAMID_SIDES_PIXELS:
            scaled_size = np.array(image.size) * side_pixels / math.sqrt(math.prod(image.size))
            width_cells, height_cells = np.clip(scaled_size // CELL_PIXELS, 2, MAX_SIDE_CELLS).astype(int).tolist()
            pixels = resize_pil_image(image, (width_cells * CELL_PIXELS, height_cells * CELL_PIXELS))
            feature_map = compute_hog(pixels[None].to(self.device))[0]
            descriptors.append(feature_map.unfold(0, 2, 1).unfold(1, 2, 1).reshape(-1, DESCRIPTOR_DIM))
        return torch.cat(descriptors)

    def fit(self, images: Iterable[Tensor], image_count: int) -> None:
        rng = np.random.default_rng(0)
        descriptors_per_image = MAX_FIT_DESCRIPTORS // image_count
        sampled_descriptors = []
        for image in images:
            descriptors = self._compute_descriptors(InMemoryImage(image).load()).cpu().numpy()
            sampled_descriptors.append(rng.permutation(descriptors)[:descriptors_per_image].copy())
        self.fisher.fit(np.vstack(sampled_descriptors))

    def encode_image(self, image: Image.Image, boxes: Boxes) -> CacheEntry:
        region_features = torch.empty(len(boxes), self.feature_dim, dtype=torch.float16, device=self.device)
        for start in range(0, len(boxes), CROP_BATCH_SIZE):
            batch = slice(start, start + CROP_BATCH_SIZE)
            crops = torch.stack([resize_pil_image(image, (CROP_PIXELS, CROP_PIXELS), box) for box in boxes[batch]])
            region_features[batch] = F.normalize(compute_hog(crops.to(self.device)).flatten(1))
        global_features = self.fisher(self._compute_descriptors(image)).half()
        return {"region_features": region_features, "global_features": global_features}
