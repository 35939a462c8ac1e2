"""Bootstrap replicates of a test's metrics, from resamples that depend only on the test images."""

import hashlib
from collections.abc import Sequence

import numpy as np

from experiments.results.bootstrap import Replicates
from partwise.metrics.outcomes import Outcomes, compute_resampled_metrics

NUM_REPLICATES = 200  # Only their variance is used. Its square root then has a standard error of 5 %.
MIN_IMAGE_COUNT = 2


def compute_replicates(outcomes: Outcomes, source_ids: Sequence[str], stage: str = "test") -> dict[str, Replicates]:
    """Return the replicates of each metric of `outcomes`; none if there is only one image to resample.

    Args:
        outcomes: Of one test.
        source_ids: For each sample, identifies the image that it derives from. Samples with equal ids, such as the
            occlusion levels of an image, are resampled together. Tests with the same set of ids get paired replicates.
        stage: The prefix of the metric keys.
    """
    unique_ids, source_indices = np.unique(source_ids, return_inverse=True)
    source_count = len(unique_ids)
    if source_count < MIN_IMAGE_COUNT:
        return {}
    key = hashlib.sha256(" ".join([str(NUM_REPLICATES), *unique_ids]).encode()).hexdigest()[:16]
    # Unlike a Generator's, this stream is the same in all versions of NumPy, so runs of different years pair up.
    draws = np.random.RandomState(int(key[:8], 16)).randint(
        source_count, size=(NUM_REPLICATES, source_count), dtype="i8"
    )
    resample_counts = [np.bincount(draw, minlength=source_count) for draw in draws]
    source_counts = np.column_stack([np.ones(source_count), *resample_counts])  # The test set itself comes first.

    replicates = {}
    for metric_key, metric in compute_resampled_metrics(outcomes, source_counts[source_indices], stage).items():
        # A resample may lack all images of a rare class.
        values = np.nan_to_num(metric.values[1:], nan=metric.values[0])
        image_count = len(np.unique(source_indices[np.searchsorted(outcomes.sample_ids, metric.sample_ids)]))
        replicates[metric_key] = Replicates(key, max(image_count, MIN_IMAGE_COUNT), values)
    return replicates
