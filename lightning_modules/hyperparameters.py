"""A module's constructor arguments as plain values."""

import inspect
import json
from collections.abc import Mapping, MutableMapping
from dataclasses import fields
from typing import Any

VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def convert_to_json_types(hparams: MutableMapping[str, Any]) -> None:
    """Convert paths to strings and NumPy values to Python's, in place. Neither loads under `weights_only=True`."""
    serialized = json.dumps(dict(hparams), default=_to_json_value)
    hparams.update(json.loads(serialized))


def build_config(config_class: Any, hparams: Mapping[str, Any]) -> Any:
    """Return an instance of the dataclass `config_class`, filled from the `hparams` of the same names."""
    return config_class(**{field.name: hparams[field.name] for field in fields(config_class)})


def get_init_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the named constructor parameters of `cls` and of the base classes that receive its `**kwargs`."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _self, *base_parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        for parameter in base_parameters:
            if parameter.kind not in VARIADIC_KINDS:
                parameters.setdefault(parameter.name, parameter)
        if not any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in base_parameters):
            break
    return parameters
