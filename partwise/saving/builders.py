"""Rebuilding a model through the user's class that created it, without importing anything."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from partwise.errors import InputError

LIBRARY_PACKAGES = ("partwise", "torch", "torchvision", "timm")


class SavedModel(NamedTuple):
    """The `source` of `create_model` when a saved model is rebuilt. Its weights are loaded afterwards."""

    spec: dict[str, Any]


class BuilderRecord(NamedTuple):
    """The class that created a model, kept in the model's `builder` attribute.

    Attributes:
        class_path: Its module and qualified name.
        init_args: Its constructor's arguments, as JSON values.
        overrides_create_model: If False, the model is stock unless it contains custom layers.
    """

    class_path: str
    init_args: dict[str, Any]
    overrides_create_model: bool = True


class ModelBuilder:
    """The base of the classes that a model file may name. No other class is ever instantiated from one."""

    def create_model(self, source: Any) -> nn.Module:
        raise NotImplementedError


def get_class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _iterate_subclasses(cls: type[ModelBuilder]) -> Iterator[type[ModelBuilder]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def find_builder_class(class_path: str) -> type[ModelBuilder]:
    """Return the latest imported definition of `class_path`.

    A class that was defined in a script has the module `__main__`. It is also found in a module that imports later.
    """
    classes = list(_iterate_subclasses(ModelBuilder))
    matches = [cls for cls in classes if get_class_path(cls) == class_path]
    if not matches:
        matches = [cls for cls in classes if f"__main__.{cls.__qualname__}" == class_path]
    if matches:
        return matches[-1]
    module_name = class_path.rpartition(".")[0]
    if module_name == "__main__":
        module_name = "MODULE"
    raise InputError(
        f"this model was built by the class {class_path}, which is not imported. "
        f"Run `import {module_name}` before loading it, or pass --import {module_name} to the command."
    )


def get_custom_layers(model: nn.Module) -> dict[str, str]:
    """Return the class name of each submodule whose class is user-defined, by its path in `model`."""
    return {
        path: type(layer).__qualname__
        for path, layer in model.named_modules()
        if type(layer).__module__.partition(".")[0] not in LIBRARY_PACKAGES
    }


def check_custom_layers(model: nn.Module, expected_layers: dict[str, str]) -> None:
    """Reject a rebuilt `model` whose user-defined layers differ from those that were saved."""
    actual_layers = get_custom_layers(model)
    for path in sorted(expected_layers.keys() | actual_layers.keys()):
        expected = expected_layers.get(path, "stock layer")
        actual = actual_layers.get(path, "stock layer")
        if actual != expected:
            raise InputError(
                f"the layer '{path}' was saved as a {expected}, but is rebuilt as a {actual}. "
                "The LightningModule's create_model must build the layers that were trained."
            )
