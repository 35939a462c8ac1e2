"""Embeds the runs' bootstrap replicates and per-image outcomes within size limits."""

import base64
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.dashboard.thumbnails import load_thumbnails
from experiments.results.images import SampleKey, has_outcomes, read_image_scores, read_test_images
from experiments.results.metrics import split_level
from experiments.results.runs import Run
from partwise.errors import InputError

MAX_REPLICATE_BYTES = 5_000_000
MAX_SCORE_BYTES = 3_000_000
MAX_PREDICTION_BYTES = 2_000_000
MAX_THUMBNAIL_COUNT = 100
MAX_SEARCHED_PAIR_COUNT = 100
DIFFERING_IMAGE_COUNT = 6  # As many as the page shows for two runs
MAX_ENCODED_SCORE = 65535

RunPair = tuple[Run, Run]


def _encode_array(array: NDArray[Any], dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def embed_replicates(runs: Sequence[Run], leading_metrics: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the replicates by run name and metric key, and the keys that are left out.

    A metric is embedded for all runs or for none. `leading_metrics` always are, and per-class APs come last.
    """
    entries_by_metric = defaultdict(list)
    metrics_by_key = {key: split_level(key)[0] for key in {key for run in runs for key in run.replicates}}
    for run in runs:
        for key, replicates in run.replicates.items():
            entries_by_metric[metrics_by_key[key]].append((run.name, key, replicates))

    run_replicates: dict[str, dict[str, Any]] = defaultdict(dict)
    omitted_keys: set[str] = set()
    total_bytes = 0
    for metric in sorted(entries_by_metric, key=lambda name: (name not in leading_metrics, "/AP/" in name, len(name))):
        entries = entries_by_metric[metric]
        total_bytes += sum(4 * replicates.values.size for _, _, replicates in entries)
        if total_bytes > MAX_REPLICATE_BYTES and metric not in leading_metrics:
            omitted_keys.update(key for _, key, _ in entries)
            continue
        for name, key, replicates in entries:
            run_replicates[name][key] = {
                "key": replicates.key,
                "numImages": replicates.num_images,
                "encodedValues": _encode_array(replicates.values, "<f4"),
            }
    return run_replicates, sorted(omitted_keys)


@dataclass(eq=False)
class _TestSet:
    """The test samples of some runs, in the order of their scores."""

    sample_keys: list[SampleKey]
    file_names: list[str]
    runs: list[Run] = field(default_factory=list)


class OutcomeStore:
    """Embeds the runs' scores on each test image, and the images on which compared runs differ most.

    Attributes:
        run_outcomes: The JSON object of each run, by name. It has an `error` if its scores are not embedded.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        """Read the scores of `runs`, the first of which have priority."""
        self.run_outcomes: dict[str, dict[str, Any]] = {}
        self._test_sets: dict[object, _TestSet] = {}
        self._scores: dict[str, tuple[_TestSet, NDArray[np.float64]]] = {}
        self._byte_count = 0
        self._prediction_byte_count = 0
        for run in runs:
            self.run_outcomes[run.name] = {"isStored": has_outcomes(run.directory)}
            try:
                self._add_scores(run)
            except InputError as error:
                self.run_outcomes[run.name]["error"] = str(error)

    def _add_scores(self, run: Run) -> None:
        if not has_outcomes(run.directory):
            raise InputError("it has no per-image outcomes. `partwise test` stores them.")
        if self._byte_count > MAX_SCORE_BYTES:
            raise InputError("the page has reached its size limit for per-image outcomes.")
        scores_by_sample = read_image_scores(run.directory)
        sample_keys = list(scores_by_sample)
        scores = np.array(list(scores_by_sample.values()))
        identity = (run.record.result.get("test_fingerprint"), tuple(sample_keys))
        if identity not in self._test_sets:
            names_by_key = {image.key: image.file_name for image in read_test_images(run.directory)}
            file_names = [names_by_key[key] for key, _ in sample_keys]
            self._test_sets[identity] = _TestSet(sample_keys, file_names)
            self._byte_count += len(json.dumps([sample_keys, file_names]))
        test_set = self._test_sets[identity]
        test_set.runs.append(run)
        self._scores[run.name] = (test_set, scores)
        self._byte_count += 2 * len(scores)
        encoded_scores = (scores.clip(0, 1) * MAX_ENCODED_SCORE).round()
        self.run_outcomes[run.name] |= {"encodedScores": _encode_array(encoded_scores, "<u2"), "predictions": {}}

    def _rank_samples(self, pair: RunPair, level: int | None) -> list[tuple[_TestSet, int]]:
        """Return the samples at `level`, or at any level, on which two runs differ most."""
        (test_set, scores), (other_set, other_scores) = (self._scores[run.name] for run in pair)
        other_indices = {sample_key: index for index, sample_key in enumerate(other_set.sample_keys)}
        gaps = {
            index: abs(scores[index] - other_scores[other_indices[sample_key]])
            for index, sample_key in enumerate(test_set.sample_keys)
            if sample_key in other_indices and level in (None, sample_key[1])
        }
        indices = sorted((index for index, gap in gaps.items() if gap > 0), key=lambda index: -gaps[index])
        return [
            sample
            for index in indices[:DIFFERING_IMAGE_COUNT]
            for sample in ((test_set, index), (other_set, other_indices[test_set.sample_keys[index]]))
        ]

    def _iterate_differing_samples(self, pairs: Sequence[RunPair]) -> Iterator[tuple[_TestSet, int]]:
        """Yield the top samples of all pairs in turn, first at any level and then at each level."""
        pairs = [pair for pair in pairs if all(run.name in self._scores for run in pair)][:MAX_SEARCHED_PAIR_COUNT]
        levels = sorted({level for test_set in self._test_sets.values() for _, level in test_set.sample_keys})
        for level_group in ([None], levels):
            rankings = [self._rank_samples(pair, level) for pair in pairs for level in level_group]
            yield from filter(None, itertools.chain(*itertools.zip_longest(*rankings)))

    def _add_predictions(self, run: Run, sample_indices: Mapping[SampleKey, int]) -> None:
        if not sample_indices or self._prediction_byte_count > MAX_PREDICTION_BYTES:
            return
        try:
            outcomes = read_test_images(run.directory)
        except InputError as error:
            self.run_outcomes[run.name]["error"] = str(error)
            return
        predictions = {
            sample_indices[outcome.key, outcome.level]: [
                {"label": label, "score": round(score, 3), "box": box}
                for label, score, box in outcome.predictions
                if np.isfinite([score, *(box or ())]).all()
            ]
            for outcome in outcomes
            if (outcome.key, outcome.level) in sample_indices
        }
        self.run_outcomes[run.name]["predictions"] = predictions
        self._prediction_byte_count += len(json.dumps(predictions))

    def embed_test_sets(self, pairs: Sequence[RunPair]) -> list[dict[str, Any]]:
        """Return the JSON object of each test set, with thumbnails for the comparisons of `pairs`."""
        selected_samples: dict[tuple[_TestSet, int], None] = {}
        for sample in self._iterate_differing_samples(pairs):
            selected_samples[sample] = None
            if len(selected_samples) == MAX_THUMBNAIL_COUNT:
                break

        descriptions = []
        for test_set_index, test_set in enumerate(self._test_sets.values()):
            indices = {test_set.sample_keys[index]: index for owner, index in selected_samples if owner is test_set}
            thumbnails, error = load_thumbnails(test_set.runs, list(indices))
            for run in test_set.runs:
                self.run_outcomes[run.name]["testSetIndex"] = test_set_index
                self._add_predictions(run, {sample_key: indices[sample_key] for sample_key in thumbnails})
            descriptions.append(
                {
                    "keys": [key for key, _ in test_set.sample_keys],
                    "levels": [level for _, level in test_set.sample_keys],
                    "fileNames": test_set.file_names,
                    "thumbnails": {indices[sample_key]: thumbnail for sample_key, thumbnail in thumbnails.items()},
                    "error": error,
                }
            )
        return descriptions
