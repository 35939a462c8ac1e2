"""Infers the factors that distinguish runs. Runs with equal factors are one experiment with different seeds."""

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from experiments.results.collecting import RunRecord
from experiments.results.metrics import get_task

# Apart from the seed, these settings affect where or how fast a run executes, but not its result.
NON_FACTOR_PREFIXES = (
    "seed_everything",
    "wandb.",
    "model.cache",
    "data.num_workers",
    "trainer.enable_",
    "trainer.logger",
    "trainer.log_every_n_steps",
    "trainer.profiler",
    "trainer.accelerator",
)
# These data settings leave the samples unchanged.
LOADING_PREFIXES = ("data.batch_size", "data.min_epoch_size", "data.image_size", "data.transform", "data.train_")
# These leave the test images of each occlusion level unchanged.
NON_TEST_PREFIXES = (*LOADING_PREFIXES, "data.layout", "data.levels", "data.val_", "data.num_train", "data.num_val")
MODEL_FACTOR = "model"
DATA_FACTOR = "data"
DATA_VERSION_FACTOR = "data version"
CODE_VERSION_FACTOR = "code version"
RETEST_FACTOR = "retest"
SCALE_RUN_KEY = "model.scale_run"
UNKNOWN_VERSION = "unknown"
VERSION_LENGTH = 8

Factors = dict[str, str]


class RunIdentity(NamedTuple):
    """What distinguishes a run from the others.

    Attributes:
        factors: Those of its sweep, then the other settings and the versions that distinguish it.
        dataset: Equal for runs whose test scores can be compared.
    """

    factors: Factors
    dataset: str


@lru_cache(maxsize=4096, typed=True)
def _format_scalar(value: float | None) -> str:
    return json.dumps(value)


def format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, int | float):
        return _format_scalar(value)
    return json.dumps(value, default=str, ensure_ascii=False)


def is_data_factor(factor: str) -> bool:
    """Return whether the values of `factor` stand for different test data."""
    is_test_setting = factor.startswith("data.") and not factor.startswith(NON_TEST_PREFIXES)
    return is_test_setting or factor in (DATA_FACTOR, DATA_VERSION_FACTOR, RETEST_FACTOR)


def _get_candidate_factors(record: RunRecord) -> Factors:
    """Return the settings of `record` that can be factors, with short names for its model class and its dataset."""
    # Without the suffix, `optimizer: null` and `optimizer.class_path: NAME` are two values of one factor.
    settings = {
        key.removesuffix(".class_path"): format_value(value)
        for key, value in record.config.items()
        if not key.startswith(NON_FACTOR_PREFIXES)
    }
    model_name = settings.pop(MODEL_FACTOR, "").rpartition(".")[2]
    data_class_name = settings.pop(DATA_FACTOR, "").rpartition(".")[2]
    dataset_name = PurePath(settings.pop("data.root", data_class_name)).name
    if record.result.get("synthetic"):
        dataset_name += " (synthetic)"
    if SCALE_RUN_KEY in settings and record.factors:  # The path of a shared trial changes when its sweep moves.
        settings[SCALE_RUN_KEY] = PurePath(settings[SCALE_RUN_KEY]).name
    return {MODEL_FACTOR: model_name, DATA_FACTOR: dataset_name, **settings}


def _find_varying_groups(group_keys: Sequence[Hashable], values: Sequence[str | None]) -> set[Hashable]:
    """Return those `group_keys` whose runs have different `values`, ignoring None."""
    group_values = defaultdict(set)
    for group_key, value in zip(group_keys, values, strict=True):
        if value is not None:
            group_values[group_key].add(value)
    return {group_key for group_key, unique_values in group_values.items() if len(unique_values) > 1}


def _describe_data(candidates: Factors, ignored_prefixes: tuple[str, ...]) -> str:
    """Return the data settings as one string. Null values are omitted, since older runs lack newer keys."""
    settings = {
        key: value
        for key, value in candidates.items()
        if key.startswith(DATA_FACTOR) and not key.startswith(ignored_prefixes) and value != "null"
    }
    return repr(sorted(settings.items()))


def _find_datasets(records: Sequence[RunRecord], run_candidates: Sequence[Factors]) -> list[str]:
    """Return a key for each run that is equal for equal test settings, or for equal test images under two names."""
    datasets = []
    dataset_by_fingerprint: dict[str, str] = {}
    dataset_by_settings: dict[str, str] = {}
    for record, candidates in zip(records, run_candidates, strict=True):
        settings = get_task(record.result.get("metrics", ())) + _describe_data(candidates, NON_TEST_PREFIXES)
        fingerprint = record.result.get("test_fingerprint") or settings
        known_dataset = dataset_by_fingerprint.get(fingerprint, str(len(dataset_by_settings)))
        dataset = dataset_by_settings.setdefault(settings, known_dataset)
        dataset_by_fingerprint.setdefault(fingerprint, dataset)
        datasets.append(dataset)
    return datasets


def _select_factor_keys(
    records: Sequence[RunRecord], run_candidates: Sequence[Factors], datasets: Sequence[str]
) -> list[str]:
    """Return the candidate keys that are swept, or that vary among runs whose swept factors are equal."""
    swept_keys = {key for record in records for key in record.factors}
    has_mixed_sweeps = len({frozenset(record.factors) - {RETEST_FACTOR} for record in records}) > 1
    is_root_swept = all("data.root" in record.factors for record in records)
    sweep_groups = [format_value(record.factors) for record in records]
    model_groups = list(zip(sweep_groups, (candidates[MODEL_FACTOR] for candidates in run_candidates), strict=True))

    factor_keys = []
    for key in dict.fromkeys(key for candidates in run_candidates for key in candidates):
        values = [candidates.get(key) for candidates in run_candidates]
        if key in swept_keys:
            is_factor = True
        elif len(set(values) - {None}) == 1 or (key == DATA_FACTOR and is_root_swept):
            is_factor = False
        elif key == MODEL_FACTOR or is_data_factor(key):
            is_factor = has_mixed_sweeps or bool(_find_varying_groups(sweep_groups, values))
        elif key == SCALE_RUN_KEY:  # Each dataset has its own.
            is_factor = bool(_find_varying_groups(list(zip(model_groups, datasets, strict=True)), values))
        else:  # Models have different defaults, so only a difference within one model counts.
            is_factor = bool(_find_varying_groups(model_groups, values))
        if is_factor:
            factor_keys.append(key)
    return factor_keys


def _get_data_versions(records: Sequence[RunRecord]) -> list[str]:
    """Return a hash of each run's data. That of a retest covers only the test split, so its trained run's is added."""
    results_by_directory = {record.directory: record.result for record in records}
    versions = []
    for record in records:
        version = str(record.result.get("data_fingerprint"))[:VERSION_LENGTH]
        if "trained_run" in record.result:
            trained_result = results_by_directory.get((record.directory / record.result["trained_run"]).resolve())
            if trained_result:
                trained_version = str(trained_result.get("data_fingerprint"))[:VERSION_LENGTH]
                has_equal_test = trained_result.get("test_fingerprint") == record.result.get("test_fingerprint")
                version = trained_version if has_equal_test else f"{trained_version}/{version}"
        versions.append(version)
    return versions


def _find_changed_datasets(
    records: Sequence[RunRecord], run_candidates: Sequence[Factors], identities: Sequence[RunIdentity]
) -> set[str]:
    """Return the datasets in which equal settings selected different images or labels."""
    data_settings = [_describe_data(candidates, LOADING_PREFIXES) for candidates in run_candidates]
    # Fingerprints are comparable only within one format, and among trained runs or among retests.
    fingerprint_groups = [
        (settings, record.result.get("format"), (record.directory / "model").is_dir())
        for settings, record in zip(data_settings, records, strict=True)
    ]
    checks: list[tuple[Sequence[Hashable], Sequence[str | None]]] = [
        ([repr(identity.factors) for identity in identities], _get_data_versions(records)),
        (fingerprint_groups, [record.result.get("data_fingerprint") for record in records]),
        (data_settings, [record.result.get("test_fingerprint") for record in records]),
    ]
    changed_datasets = set()
    for group_keys, fingerprints in checks:
        varying_groups = _find_varying_groups(group_keys, fingerprints)
        for identity, group_key in zip(identities, group_keys, strict=True):
            if group_key in varying_groups:
                changed_datasets.add(identity.dataset)
    return changed_datasets


def _add_versions(
    records: Sequence[RunRecord], run_candidates: Sequence[Factors], identities: list[RunIdentity]
) -> None:
    """Add the versions of the data and of the code to `identities`, if the settings do not determine them."""
    changed_datasets = _find_changed_datasets(records, run_candidates, identities)
    if changed_datasets:
        for index, (record, version) in enumerate(zip(records, _get_data_versions(records), strict=True)):
            factors, dataset = identities[index]
            if dataset in changed_datasets:
                dataset += f"/{record.result.get('test_fingerprint') or version}"
            identities[index] = RunIdentity(factors | {DATA_VERSION_FACTOR: version}, dataset)

    code_versions = [str(record.result.get("source_hash") or UNKNOWN_VERSION)[:VERSION_LENGTH] for record in records]
    if _find_varying_groups([repr(identity.factors) for identity in identities], code_versions):
        for identity, version in zip(identities, code_versions, strict=True):
            identity.factors[CODE_VERSION_FACTOR] = version


def identify_runs(records: Sequence[RunRecord]) -> list[RunIdentity]:
    """Return the factors and the dataset of each record. The factors of all records are in one order."""
    run_candidates = [_get_candidate_factors(record) for record in records]
    datasets = _find_datasets(records, run_candidates)
    inferred_keys = _select_factor_keys(records, run_candidates, datasets)
    factor_keys = list(dict.fromkeys([*(key for record in records for key in record.factors), *inferred_keys]))

    identities = []
    for record, candidates, dataset in zip(records, run_candidates, datasets, strict=True):
        values = candidates | {key: format_value(value) for key, value in record.factors.items()}
        identities.append(RunIdentity({key: values[key] for key in factor_keys if key in values}, dataset))
    _add_versions(records, run_candidates, identities)

    if not any(identity.factors for identity in identities):
        for identity, candidates in zip(identities, run_candidates, strict=True):
            identity.factors[MODEL_FACTOR] = candidates[MODEL_FACTOR]
    return identities


def find_factors(records: Sequence[RunRecord]) -> list[Factors]:
    """Return the factors of each record: those of its sweep, then the other settings that distinguish it."""
    return [identity.factors for identity in identify_runs(records)]
