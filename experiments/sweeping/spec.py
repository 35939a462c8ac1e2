"""The schema of a sweep file, and its command-line overrides. docs/sweeps.md describes the keys."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from experiments.results.factors import RETEST_FACTOR
from experiments.results.view import LEVEL_AXIS, METRIC_AXIS, SEED_AXIS, check_table_config, parse_table_config
from experiments.settings import flatten_settings, read_settings
from partwise.errors import InputError, check_argument, format_suggestion, wrap_read_errors

MAX_TRIAL_COUNT = 10_000
RESERVED_FACTORS = (LEVEL_AXIS, METRIC_AXIS, SEED_AXIS, RETEST_FACTOR, "seed_everything")
COMMAND_LINE_FIELDS = ("trial_overrides", "sweep_arguments")

# Left empty, these sections set nothing. An empty `optimizer`, in contrast, removes the recipe's.
REQUIRED_SECTIONS = ("model", "data", "trainer", "wandb")

Settings = dict[str, Any]


def is_nonblank_text(value: Any) -> bool:
    return isinstance(value, str) and value.strip() != ""


def _check_key_names(section_name: str, section: Settings) -> None:
    for key in section:
        check_argument(is_nonblank_text(key), f"a key of {section_name}", key, "a name")


@dataclass(frozen=True)
class SearchConfig:
    """A hyperparameter search. `space` maps each key to a list of choices, or to `low`, `high` and optionally `log`."""

    space: Settings = field(default_factory=dict)
    method: Literal["random", "optuna"] = "optuna"
    trials: int = 20
    metric: str = "val/mAP"
    mode: Literal["max", "min"] = "max"

    def __post_init__(self) -> None:
        has_space = isinstance(self.space, dict) and len(self.space) > 0
        check_argument(has_space, "search.space", self.space, "a mapping of keys to their ranges")
        _check_key_names("search.space", self.space)
        check_argument(self.method in ("random", "optuna"), "search.method", self.method, "random or optuna")
        is_valid_count = isinstance(self.trials, int) and 1 <= self.trials <= MAX_TRIAL_COUNT
        check_argument(is_valid_count, "search.trials", self.trials, f"an integer from 1 to {MAX_TRIAL_COUNT:,}")
        is_validation_metric = str(self.metric).startswith("val/")
        check_argument(is_validation_metric, "search.metric", self.metric, "a validation metric, such as val/mAP")
        check_argument(self.mode in ("max", "min"), "search.mode", self.mode, "max or min")


def _check_factor(factor: str, values: Any) -> None:
    has_variants = isinstance(values, dict) and all(isinstance(variant, dict) for variant in values.values())
    is_valid = (has_variants or isinstance(values, list)) and len(values) > 0
    is_setting = "." in factor or factor == "recipe"
    expected = "a list of values" if is_setting else "a mapping of variant names to their settings"
    check_argument(is_valid, f"grid.{factor}", values, expected)

    unique_values = {json.dumps(value, default=str) for value in values}
    check_argument(len(unique_values) == len(values), f"grid.{factor}", values, "free of duplicates")
    check_argument(factor not in RESERVED_FACTORS, "a key of grid", factor, f"none of {', '.join(RESERVED_FACTORS)}")


@dataclass(frozen=True)
class Sweep:
    """The keys of a sweep file, and two fields that come from the command line.

    Attributes:
        trial_overrides: The unparsed value of each `--section.key VALUE`, by key.
        sweep_arguments: Each `--sweep.key=VALUE`. They are already applied to the other fields.
    """

    name: str = ""
    recipe: str | None = None
    settings: Settings = field(default_factory=dict)
    grid: dict[str, list[Any] | dict[str, Settings]] = field(default_factory=dict)
    seeds: list[int] = field(default_factory=lambda: [0])
    shared: dict[str, str] = field(default_factory=dict)
    search: SearchConfig | None = None
    table: Settings = field(default_factory=dict)
    gpus: float | None = None
    cpus: int | None = None
    trial_overrides: dict[str, str] = field(default_factory=dict)
    sweep_arguments: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for key in ("settings", "grid", "shared"):
            value = getattr(self, key)
            check_argument(isinstance(value, dict), key, value, "a mapping")
            _check_key_names(key, value)
        for key, recipe_name in self.shared.items():
            check_argument(is_nonblank_text(recipe_name), f"shared.{key}", recipe_name, "the name or path of a recipe")
        for factor, values in self.grid.items():
            _check_factor(factor, values)
        self._check_seeds()
        self._check_resources()
        if self.search is not None and (self.grid or len(self.seeds) > 1):
            raise InputError("search cannot be combined with grid or several seeds; run its best settings as a grid")
        check_table_config(self.table, {factor: list(self.grid.get(factor, ())) for factor in self.factors})

        trial_count = math.prod(len(values) for values in self.grid.values()) * len(self.seeds)
        if trial_count > MAX_TRIAL_COUNT:
            raise InputError(f"the sweep has {trial_count:,} trials, more than the limit of {MAX_TRIAL_COUNT:,}")

    def _check_seeds(self) -> None:
        expected = "a list of distinct non-negative integers"
        is_integer_list = isinstance(self.seeds, list) and all(isinstance(seed, int) for seed in self.seeds)
        check_argument(is_integer_list and len(self.seeds) > 0, "seeds", self.seeds, expected)
        check_argument(min(self.seeds) >= 0 and len(set(self.seeds)) == len(self.seeds), "seeds", self.seeds, expected)

    def _check_resources(self) -> None:
        if self.gpus is not None:
            is_non_negative = isinstance(self.gpus, int | float) and self.gpus >= 0
            is_valid = is_non_negative and (self.gpus < 1 or float(self.gpus).is_integer())
            check_argument(is_valid, "gpus", self.gpus, "a fraction of one GPU or a non-negative integer")
        if self.cpus is not None:
            check_argument(isinstance(self.cpus, int) and self.cpus > 0, "cpus", self.cpus, "a positive integer")

    @property
    def factors(self) -> list[str]:
        return list(self.grid if self.search is None else self.search.space)

    @property
    def table_layout(self) -> Settings:
        """`table`, with the defaults of a search."""
        return self.table if self.search is None else {"metric": self.search.metric, "baseline": {}} | self.table

    @property
    def compares_validation(self) -> bool:
        """Whether the table shows a validation metric."""
        return any(metric.startswith("val/") for metric in parse_table_config(self.table).metrics or ())

    def iterate_grid(self) -> Iterator[Settings]:
        """Yield every combination of the factors' values. The value of a factor with variants is a variant's name."""
        for values in itertools.product(*self.grid.values()):
            yield dict(zip(self.grid, values, strict=True))


def _check_known_keys(schema: Any, values: Settings, prefix: str = "") -> None:
    known_keys = [prefix + entry.name for entry in fields(schema) if entry.name not in COMMAND_LINE_FIELDS]
    for name in values:
        key = f"{prefix}{name}"
        if key not in known_keys:
            raise InputError(f"unknown key '{key}' in the sweep.{format_suggestion(key, known_keys)}")


def _parse_options(arguments: Sequence[str]) -> dict[str, str]:
    """Return the value of each `--key=VALUE` or `--key VALUE`, by key."""
    options = {}
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        option, separator, value = argument.partition("=")
        if not option.startswith("--"):
            raise InputError(f"unrecognized argument '{argument}'")
        options[option.removeprefix("--")] = value if separator else next(remaining_arguments, "")
    return options


def _apply_override(values: Settings, key: str, text: str) -> None:
    """Apply `--sweep.key text` to `values`. Within a section such as `grid`, the rest of `key` is a single name."""
    max_depth = 2 if key.startswith(("search.space.", "table.filters.", "table.baseline.")) else 1
    *section_names, name = key.split(".", max_depth)
    section = values
    for section_name in section_names:
        section[section_name] = section.get(section_name) or {}
        section = section[section_name]
        check_argument(isinstance(section, dict), section_name, section, "a mapping")
    with wrap_read_errors(f"--sweep.{key}", "value"):
        section[name] = yaml.safe_load(text)


def _remove_empty_values(values: Settings) -> Settings:
    """Return `values` without those that are null or blank, so that their defaults apply."""
    return {key: value for key, value in values.items() if value is not None and str(value).strip() != ""}


def _normalize_settings(settings: Settings) -> Settings:
    """Return the settings of trials under their dotted keys, without empty sections."""
    flat_settings = flatten_settings(settings)
    return {key: value for key, value in flat_settings.items() if value is not None or key not in REQUIRED_SECTIONS}


def _normalize_variants(variants: Any) -> Any:
    """Normalize the settings of each variant of a factor. An empty variant sets nothing."""
    if not isinstance(variants, dict) or not all(isinstance(variant, dict | None) for variant in variants.values()):
        return variants  # A list of values, or a mistake that `Sweep` reports
    return {name: _normalize_settings(variant or {}) for name, variant in variants.items()}


def load_sweep(path: Path, arguments: Sequence[str] = ()) -> Sweep:
    """Read the sweep file at `path`, and apply the `--sweep.key` and `--section.key` options in `arguments`."""
    values = read_settings(path, "sweep")
    trial_overrides = {}
    sweep_arguments = []
    for key, text in _parse_options(arguments).items():
        if key.startswith("sweep."):
            _apply_override(values, key.removeprefix("sweep."), text)
            sweep_arguments.append(f"--{key}={text}")
        else:
            trial_overrides[key] = text

    _check_known_keys(Sweep, values)
    values = _remove_empty_values(values)
    name = values.get("name", path.stem)
    check_argument(not isinstance(name, dict | list), "name", name, "a single value")
    values["name"] = str(name)
    if "search" in values:
        check_argument(isinstance(values["search"], dict), "search", values["search"], "a mapping")
        _check_known_keys(SearchConfig, values["search"], prefix="search.")
        values["search"] = SearchConfig(**_remove_empty_values(values["search"]))
    if isinstance(values.get("table"), dict):
        values["table"] = _remove_empty_values(values["table"])
    if isinstance(values.get("settings"), dict):
        values["settings"] = _normalize_settings(values["settings"])
    if isinstance(values.get("grid"), dict):
        values["grid"] = {factor: _normalize_variants(variants) for factor, variants in values["grid"].items()}
    return Sweep(**values, trial_overrides=trial_overrides, sweep_arguments=sweep_arguments)
