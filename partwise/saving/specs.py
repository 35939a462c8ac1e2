"""Conversion between a model and the JSON values that describe its architecture."""

from types import ModuleType
from typing import Any, cast

from partwise.categorization.categorizer import Categorizer
from partwise.detection.base import PartDetector
from partwise.detection.deepvoting.scale import ScaleModel
from partwise.errors import InputError
from partwise.saving import categorizers, detectors
from partwise.saving.backbones import Spec
from partwise.saving.builders import (
    BuilderRecord,
    SavedModel,
    check_custom_layers,
    find_builder_class,
    get_custom_layers,
)

FORMAT = 2

Model = PartDetector | ScaleModel | Categorizer


def _get_task_module(spec: Spec) -> ModuleType:
    return categorizers if spec["kind"] == "categorizer" else detectors


def get_model_spec(model: Model) -> Spec:
    """Return the JSON values from which `build_model` creates a model of the same architecture."""
    if isinstance(model, Categorizer):
        spec = categorizers.get_categorizer_spec(model)
    else:
        spec = detectors.get_detector_spec(model)
    custom_layers = get_custom_layers(model)
    builder: BuilderRecord | None = getattr(model, "builder", None)
    builder_spec = None
    if builder is not None and (builder.overrides_create_model or custom_layers):
        builder_spec = {"class_path": builder.class_path, "init_args": builder.init_args}
    return {"format": FORMAT, **spec, "builder": builder_spec, "custom_layers": custom_layers}


def build_stock_model(spec: Spec) -> Model:
    """Build Partwise's own architecture from a `spec` of the current format."""
    if spec["kind"] == "categorizer":
        return categorizers.build_categorizer(spec)
    return detectors.build_detector(spec)


def build_model(spec: Spec) -> Model:
    """Build a model from a `spec` of any format. Its only weights are those of frozen backbones from the hub."""
    if spec["format"] > FORMAT:
        raise InputError(f"the model has format {spec['format']}, and this Partwise reads up to {FORMAT}; upgrade it")
    if spec["format"] == 1:
        return build_stock_model(_get_task_module(spec).migrate_format_1_spec(spec))

    model: Any
    if spec["builder"] is None:
        model = build_stock_model(spec)
    else:
        record = BuilderRecord(spec["builder"]["class_path"], spec["builder"]["init_args"])
        builder = find_builder_class(record.class_path)(**record.init_args)
        model = builder.create_model(SavedModel(spec))
        model.builder = record
    check_custom_layers(model, spec["custom_layers"])
    return cast(Model, model)


def migrate_state_dict[T](state_dict: dict[str, T], spec: Spec, prefix: str = "") -> dict[str, T]:
    """Rename the keys of a `state_dict` that was saved with `spec`. The model's keys start with `prefix`."""
    if spec["format"] > 1:
        return state_dict
    renamed_prefixes = _get_task_module(spec).FORMAT_1_STATE_KEYS

    def migrate_key(key: str) -> str:
        for old_prefix, new_prefix in renamed_prefixes.items():
            if key.startswith(prefix + old_prefix):
                return prefix + new_prefix + key.removeprefix(prefix + old_prefix)
        return key

    return {migrate_key(key): value for key, value in state_dict.items()}
