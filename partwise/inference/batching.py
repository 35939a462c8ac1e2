"""Batched, multithreaded processing of the image files and PIL images that users pass to a predictor."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from partwise.errors import InputError, wrap_read_errors
from partwise.io.images import read_image, to_oriented_rgb
from partwise.runtime.threads import map_in_threads, map_with_prefetch

ImageInput = str | os.PathLike[str] | Image.Image
ImageInputs = ImageInput | Iterable[ImageInput]
ImageLoader = Callable[[], Image.Image]

CPU_BATCH_SIZE = 2
GPU_BATCH_SIZE = 64
MAX_CPU_WORKER_COUNT = 4  # More threads would wait for the GIL.
GPU_WORKER_COUNT = 2


class ImageBatch(NamedTuple):
    """Decoded images.

    Attributes:
        start: The index of the first one among all inputs.
        loaders: Each returns an image from memory.
        reloaders: Each decodes the source again, so that a result that keeps it holds no pixels.
    """

    start: int
    loaders: list[ImageLoader]
    reloaders: list[ImageLoader]


class _PendingBatch(NamedTuple):
    start: int
    inputs: list[ImageInput]
    reloaders: list[ImageLoader]


def _decode_image(image: ImageInput) -> Image.Image:
    if isinstance(image, Image.Image):
        with wrap_read_errors("PIL image", "image"):
            return to_oriented_rgb(image)
    if not isinstance(image, str | os.PathLike):
        raise InputError(f"an image must be a path or a PIL image, got {type(image).__name__}")
    return read_image(Path(image))


def _make_constant_loader(image: Image.Image) -> ImageLoader:
    return lambda: image


def _iterate_batches(images: ImageInputs, batch_size: int) -> Iterator[_PendingBatch]:
    remaining = iter([images] if isinstance(images, str | os.PathLike | Image.Image) else images)
    for start in count(step=batch_size):
        batch = _PendingBatch(start, [], [])
        for image in islice(remaining, batch_size):
            # A PIL image is copied at once: its owner may change it, and its file is not thread-safe.
            batch.inputs.append(_decode_image(image) if isinstance(image, Image.Image) else image)
            batch.reloaders.append(partial(_decode_image, image))
        if not batch.inputs:
            return
        yield batch


def _get_worker_count(device: torch.device, thread_count: int) -> int:
    """On a CPU, return the largest count whose equal shares of torch's threads leave at most an eighth idle."""
    if device.type != "cpu":
        return GPU_WORKER_COUNT
    worker_counts = range(1, MAX_CPU_WORKER_COUNT + 1)
    return max(worker_count for worker_count in worker_counts if thread_count % worker_count <= thread_count / 8)


def map_image_batches[R](function: Callable[[ImageBatch], R], images: ImageInputs, device: torch.device) -> Iterator[R]:
    """Yield `function(batch)` for consecutive batches of `images`, so that memory does not grow with their number.

    Several batches are processed at once, so that one's decoding and drawing overlap another's backbone pass.
    """
    thread_count = torch.get_num_threads()
    worker_count = _get_worker_count(device, thread_count)

    def process_batch(batch: _PendingBatch) -> R:
        loaders = [_make_constant_loader(image) for image in map_in_threads(_decode_image, batch.inputs)]
        return function(ImageBatch(batch.start, loaders, batch.reloaders))

    def set_worker_thread_count() -> None:
        torch.get_num_threads()  # A thread's first call would undo the setting.
        torch.set_num_threads(max(1, thread_count // worker_count))

    remaining_batches = _iterate_batches(images, CPU_BATCH_SIZE if device.type == "cpu" else GPU_BATCH_SIZE)
    first_batches = list(islice(remaining_batches, worker_count))
    batches = chain(first_batches, remaining_batches)
    if worker_count == 1 or len(first_batches) < worker_count:
        yield from map(process_batch, batches)
        return
    try:
        yield from map_with_prefetch(process_batch, batches, worker_count, set_worker_thread_count)
    finally:
        torch.set_num_threads(thread_count)  # For threads that start later
