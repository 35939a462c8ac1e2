"""A run's configuration: a recipe and the command line's overrides, read by Lightning's parser."""

from experiments.config.loading import Config, load_config
from experiments.config.schema import PATH_KEYS, WandbSettings
from experiments.config.signatures import get_constructor_parameters

__all__ = ["PATH_KEYS", "Config", "WandbSettings", "get_constructor_parameters", "load_config"]
