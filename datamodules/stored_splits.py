"""The splits of stored runs that recognized only identical files as copies. Such a run resumes on its own images."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from datamodules.splitting import SampleSplitter
from partwise.scenes import CategorizationSample, DetectionSample


def _remove_identical_samples(samples: list[Any], scored_samples: list[Any]) -> list[Any]:
    """Return a categorizer's `samples` without `scored_samples`, except where a category has no other sample."""
    if not samples or isinstance(samples[0], DetectionSample):
        return samples
    scored_keys = {sample.key for sample in scored_samples}
    unique_labels = {label for sample in samples if sample.key not in scored_keys for label in sample.labels}
    return [sample for sample in samples if sample.key not in scored_keys or not unique_labels >= set(sample.labels)]


class IdenticalFileSplitter[S: (DetectionSample, CategorizationSample)](SampleSplitter[S]):
    """Reproduces the training and validation samples of a run whose `data.json` lacks `groups_copies`."""

    def _find_groups(self, samples: Sequence[S]) -> list[int]:
        group_by_digest: dict[str, int] = {}
        return [group_by_digest.setdefault(sample.digest, len(group_by_digest)) for sample in samples]

    @cached_property
    def _val_samples(self) -> list[S]:
        return self._train_val_split[1]

    @cached_property
    def _train_samples(self) -> list[S]:
        samples = self._train_val_split[0]
        return _remove_identical_samples(samples, self._val_samples + self._get_source_samples("test"))
