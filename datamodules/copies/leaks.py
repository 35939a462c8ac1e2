"""Removal of the samples that would let a model be scored on an image that it has seen."""

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from datamodules.copies.grouping import ImageSample, find_copy_groups, get_labels
from partwise.errors import InputError
from partwise.scenes import CategorizationSample, DetectionSample

log = logging.getLogger("partwise")


class TrainingImages(NamedTuple):
    """What a trained model has seen.

    Attributes:
        digests: The hashes of its training and validation files.
        samples: Those of the files that are still available. Their copies can be recognized too.
    """

    digests: Collection[str]
    samples: Sequence[ImageSample] = ()


def _get_window(sample: ImageSample) -> tuple[int, ...] | None:
    return sample.window if isinstance(sample, CategorizationSample) else None


def _is_blank_negative(sample: ImageSample) -> bool:
    """Return whether `sample` has one color and no object. A model cannot gain from having seen it."""
    return isinstance(sample, DetectionSample) and not sample.objects and len(set(sample.thumbnail)) == 1


def _find_originals(samples: Sequence[ImageSample], references: Sequence[ImageSample]) -> list[ImageSample | None]:
    """Return, for each of `samples`, one of `references` of which it is a copy, or None.

    Different windows of one image, such as two persons with their own actions, are not copies.
    """
    if not samples or not references:
        return [None] * len(samples)
    all_samples = [*samples, *references]
    keys = list(zip(find_copy_groups(all_samples), map(_get_window, all_samples), strict=True))
    reference_by_key = dict(zip(keys[len(samples) :], references, strict=True))
    return [reference_by_key.get(key) for key in keys[: len(samples)]]


def remove_leaks[S: ImageSample](samples: list[S], scored_samples: Sequence[S], is_training: bool) -> list[S]:
    """Return the training or validation `samples` without copies of `scored_samples`.

    Raises:
        InputError: No training image is left, in total or of one category.
    """
    pairs = list(zip(samples, _find_originals(samples, scored_samples), strict=True))
    pairs = [(sample, None if _is_blank_negative(sample) else original) for sample, original in pairs]
    leaks = [(sample, original) for sample, original in pairs if original is not None]
    if not leaks:
        return samples

    remaining_samples = [sample for sample, original in pairs if original is None]
    remaining_labels = {label for sample in remaining_samples for label in get_labels(sample)}
    for sample, original in leaks:
        lost_labels = [label for label in get_labels(sample) if label not in remaining_labels]
        if is_training and (lost_labels or not remaining_samples):
            subject = f"every training image of '{lost_labels[0]}'" if lost_labels else "every training image"
            raise InputError(
                f"{sample.path}: is a copy of {original.path}, and {subject} is a copy of a validation or test image; "
                "remove the copies from one split, or add other images"
            )
    log.warning(
        "Removed %d images from %s because they are copies of images in another split, such as %s of %s",
        len(leaks),
        "training" if is_training else "validation",
        leaks[0][0].path,
        leaks[0][1].path,
    )
    return remaining_samples


def remove_training_images[S: ImageSample](samples: Sequence[S], training_images: TrainingImages) -> list[S]:
    """Return the `samples` that are neither `training_images` nor copies of them.

    Raises:
        InputError: None is left.
    """
    unavailable_digests = set(training_images.digests) - {sample.digest for sample in training_images.samples}
    seen_samples = [sample for sample in samples if sample.digest in unavailable_digests]
    originals = _find_originals(samples, [*training_images.samples, *seen_samples])
    pairs = zip(samples, originals, strict=True)
    unseen_samples = [sample for sample, original in pairs if original is None or _is_blank_negative(sample)]
    if samples and not unseen_samples:
        raise InputError(
            f"{samples[0].path}: all {len(samples)} images to test on are the model's training or validation images, "
            "or copies of them; test on other images"
        )
    return unseen_samples
