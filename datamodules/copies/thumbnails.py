"""Copies that their pixels give away: re-encoded, resized, flipped, rotated by right angles, or brightened.

A nearest-neighbor search over a few DCT coefficients proposes pairs, and the full thumbnails decide.
The test is strict, because the images of a fixed camera are similar without being copies.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from partwise.io.images import THUMBNAIL_SIZE

Thumbnails = NDArray[np.float32]  # (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE) gray levels from 0 to 255

NUM_FREQUENCIES = 4
NUM_NEIGHBORS = 6
MAX_DESCRIPTOR_DISTANCE = 0.15
SEARCH_TOLERANCE = 5
CHUNK_SIZE = 2048
MAX_EXHAUSTIVE_SEARCH_SIZE = 2048

MIN_CONTRAST = 2.0  # A thumbnail with a lower standard deviation is blank, and identifies nothing.
MAX_ENCODING_ERROR = 3.0
MIN_TEXTURE_DETAIL = 1.0
MIN_TEXTURED_FRACTION = 0.4
TONE_CURVE_DEGREE = 3
MAX_TONE_RESIDUAL = 0.4  # In standard deviations of the thumbnail
MAX_RELABELED_TONE_RESIDUAL = 0.1  # A small object can be replaced within `MAX_TONE_RESIDUAL`.
MIN_DETAIL_CORRELATION = 0.97


def _standardize(thumbnails: Thumbnails) -> Thumbnails:
    centered = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)
    deviations = np.sqrt(np.square(centered).mean(axis=(1, 2), keepdims=True))
    standardized: Thumbnails = centered / deviations.clip(min=1e-3)
    return standardized


def _compute_descriptors(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Return (N, D) unit vectors that do not change under flips, transposition or tone scaling."""
    basis = np.cos(np.pi * np.outer(np.arange(NUM_FREQUENCIES), np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE)
    basis = (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)
    magnitudes = np.abs(basis @ _standardize(thumbnails) @ basis.T)
    transposed = magnitudes.transpose(0, 2, 1)
    is_upper_triangle = np.triu(np.ones((NUM_FREQUENCIES, NUM_FREQUENCIES), bool))
    symmetric = np.where(is_upper_triangle, np.maximum(magnitudes, transposed), np.minimum(magnitudes, transposed))
    descriptors = symmetric.reshape(len(thumbnails), -1)[:, 1:]
    unit_descriptors: NDArray[np.float32] = descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True).clip(1e-6)
    return unit_descriptors


def _compute_detail(thumbnails: Thumbnails) -> Thumbnails:
    """Return the difference between each inner pixel and the mean of its four neighbors."""
    vertical_sums = thumbnails[:, :-2, 1:-1] + thumbnails[:, 2:, 1:-1]
    horizontal_sums = thumbnails[:, 1:-1, :-2] + thumbnails[:, 1:-1, 2:]
    detail: Thumbnails = thumbnails[:, 1:-1, 1:-1] - (vertical_sums + horizontal_sums) / 4
    return detail


def _align(references: Thumbnails, thumbnails: Thumbnails) -> Thumbnails:
    """Return each of `thumbnails` in the one of its eight orientations that correlates best with its reference."""
    rotations = [np.rot90(thumbnails, turn_count, axes=(1, 2)) for turn_count in range(4)]
    orientations = np.stack(rotations + [rotation[:, :, ::-1] for rotation in rotations])
    correlations = np.einsum("onhw,nhw->on", orientations, references)
    aligned: Thumbnails = orientations[correlations.argmax(axis=0), np.arange(len(thumbnails))]
    return aligned


def _compute_tone_residuals(first: Thumbnails, second: Thumbnails) -> NDArray[np.float32]:
    """Return the (N,) largest errors of a polynomial that maps the gray levels of `first` to those of `second`."""
    powers = np.polynomial.polynomial.polyvander(first.reshape(-1, THUMBNAIL_SIZE**2), TONE_CURVE_DEGREE)
    targets = second.reshape(-1, THUMBNAIL_SIZE**2, 1)
    coefficients = np.linalg.pinv(powers.mT @ powers) @ (powers.mT @ targets)
    residuals: NDArray[np.float32] = np.abs(powers @ coefficients - targets).max(axis=(1, 2))
    return residuals


def _verify_pairs(first: Thumbnails, second: Thumbnails, has_same_classes: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return whether each thumbnail of `first` is a copy of its counterpart in `second`."""
    standardized_first = _standardize(first)
    second = _align(standardized_first, second)
    first_detail = _compute_detail(first)
    detail_correlations = (_standardize(first_detail) * _standardize(_compute_detail(second))).mean(axis=(1, 2))
    differences = np.abs(first - second)
    is_mostly_unchanged = np.median(differences, axis=(1, 2)) == 0
    has_equal_pixels = is_mostly_unchanged & (differences.max(axis=(1, 2)) <= MAX_ENCODING_ERROR)

    # Distinct drawings on a plain background can differ in nothing but tone, so only textured images may.
    is_textured = (np.abs(first_detail) >= MIN_TEXTURE_DETAIL).mean(axis=(1, 2)) >= MIN_TEXTURED_FRACTION
    tone_residuals = _compute_tone_residuals(standardized_first, _standardize(second))
    max_residuals = np.where(has_same_classes, MAX_TONE_RESIDUAL, MAX_RELABELED_TONE_RESIDUAL)
    differs_only_in_tone = is_textured & (tone_residuals <= max_residuals)
    is_copy: NDArray[np.bool_] = (detail_correlations >= MIN_DETAIL_CORRELATION) & (
        has_equal_pixels | differs_only_in_tone
    )
    return is_copy


def _split_into_chunks[T: np.generic](array: NDArray[T]) -> list[NDArray[T]]:
    return np.array_split(array, len(array) // CHUNK_SIZE + 1)


def _find_neighbors(descriptors: NDArray[np.float32]) -> tuple[NDArray[np.floating], NDArray[np.intp]]:
    """Return the (N, K) distances and indices of each unit vector's nearest neighbors, which include itself."""
    if len(descriptors) <= MAX_EXHAUSTIVE_SEARCH_SIZE:  # This takes less time than importing scipy.
        distances = np.sqrt((2 - 2 * descriptors @ descriptors.T).clip(min=0))
        neighbors = distances.argsort(axis=1, kind="stable")[:, : NUM_NEIGHBORS + 1]
        return np.take_along_axis(distances, neighbors, axis=1), neighbors

    from scipy.spatial import KDTree

    # An approximate search keeps the time near linear. Copies are much closer to each other than to any other image.
    distances, neighbors = KDTree(descriptors).query(
        descriptors, NUM_NEIGHBORS + 1, eps=SEARCH_TOLERANCE, distance_upper_bound=2 * MAX_DESCRIPTOR_DISTANCE
    )
    return distances, neighbors


def _search_pairs(
    pixels: NDArray[np.uint8], class_set_ids: NDArray[np.intp], indices: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return (K, 2) pairs of `indices` whose `pixels` show the same image."""
    if len(indices) < 2:
        return np.empty((0, 2), np.intp)

    descriptors = np.concatenate(
        [_compute_descriptors(pixels[chunk].astype(np.float32)) for chunk in _split_into_chunks(indices)]
    )
    distances, neighbors = _find_neighbors(descriptors)
    rows, columns = np.nonzero(distances <= MAX_DESCRIPTOR_DISTANCE)
    pairs = np.unique(np.sort(indices[np.stack([rows, neighbors[rows, columns]], axis=1)], axis=1), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    is_copy = []
    for chunk in _split_into_chunks(pairs):
        first, second = pixels[chunk.T].astype(np.float32)
        first_ids, second_ids = class_set_ids[chunk.T]
        is_copy.append(_verify_pairs(first, second, first_ids == second_ids))
    verified_pairs: NDArray[np.intp] = pairs[np.concatenate(is_copy)]
    return verified_pairs


def find_thumbnail_pairs(thumbnails: Sequence[bytes], class_set_ids: Sequence[int]) -> NDArray[np.intp]:
    """Return (K, 2) indices of `thumbnails` that show the same image. Larger groups are connected through them.

    Images whose annotations have different sets of classes, and so different `class_set_ids`, must match more closely.
    """
    pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    contrasts = np.concatenate([chunk.std(axis=(1, 2), dtype=np.float32) for chunk in _split_into_chunks(pixels)])
    indices = np.flatnonzero(contrasts >= MIN_CONTRAST)

    # Equal thumbnails need no search, and would make the tree degenerate.
    first_index_by_thumbnail: dict[bytes, int] = {}
    first_indices = np.empty_like(indices)
    for position, index in enumerate(indices.tolist()):
        first_indices[position] = first_index_by_thumbnail.setdefault(thumbnails[index], index)
    is_first = first_indices == indices
    equal_pairs = np.stack([first_indices, indices], axis=1)[~is_first]
    return np.concatenate([equal_pairs, _search_pairs(pixels, np.array(class_set_ids, np.intp), indices[is_first])])
