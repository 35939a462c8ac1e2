"""A trained model as a directory of JSON and safetensors. Loading one runs no code from it."""

from partwise.saving.builders import BuilderRecord, ModelBuilder, SavedModel
from partwise.saving.model_files import get_saved_state_dict, load, load_model, load_scale_model, save
from partwise.saving.specs import Model, build_model, build_stock_model, get_model_spec, migrate_state_dict

__all__ = [
    "BuilderRecord",
    "Model",
    "ModelBuilder",
    "SavedModel",
    "build_model",
    "build_stock_model",
    "get_model_spec",
    "get_saved_state_dict",
    "load",
    "load_model",
    "load_scale_model",
    "migrate_state_dict",
    "save",
]
