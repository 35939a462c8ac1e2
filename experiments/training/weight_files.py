"""The files that a run takes weights from. A setting gives only their path, so a run records their hashes."""

from functools import cache
from pathlib import Path

from experiments.config import Config
from partwise import saving
from partwise.backbones import Backbone
from partwise.io.files import compute_file_hash
from partwise.saving.model_files import WEIGHTS_FILE_NAME, find_model_directory

BACKBONE_WEIGHTS_KEY = "model.backbone_weights"
SOURCE_RUN_KEYS = ("model.scale_run", "init_from")


@cache
def _compute_cached_hash(path: Path, _version: tuple[int, ...]) -> str:
    return compute_file_hash(path)


def _compute_hash(path: Path) -> str:
    """Hash each version of a file once, since all trials of a sweep name the same file."""
    status = path.stat()
    return _compute_cached_hash(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def compute_weight_hashes(config: Config) -> dict[str, str]:
    """Return, by setting, the SHA-256 of each weights file that `config` names and that exists."""
    hashes = {}
    for key in (BACKBONE_WEIGHTS_KEY, *SOURCE_RUN_KEYS):
        value = config.flat_settings.get(key)
        if value is None:
            continue
        path = find_model_directory(Path(value)) / WEIGHTS_FILE_NAME if key in SOURCE_RUN_KEYS else Path(value)
        if path.is_file():
            hashes[key] = _compute_hash(path)
    return hashes


def is_backbone_replaced(config: Config, model_directory: Path) -> bool:
    """Return whether `model.backbone_weights` differs from the frozen backbone of a saved model.

    This serves runs that recorded no hash. It is False if there is nothing to compare, as after fine-tuning.
    """
    weights = config.flat_settings.get(BACKBONE_WEIGHTS_KEY)
    if weights is None or not Path(weights).is_file() or config.flat_settings.get("model.fine_tune"):
        return False
    modules = saving.load_model(model_directory).modules()
    name = config.flat_settings.get("model.backbone")
    backbones = [module for module in modules if isinstance(module, Backbone) and module.name == name]
    frozen_backbones = [backbone for backbone in backbones if not backbone.fine_tune]
    for backbone in frozen_backbones:
        current_backbone = Backbone(backbone.name, backbone.layer, weights, is_fixed_size=backbone.is_fixed_size)
        if current_backbone.digest == backbone.digest:
            return False  # One match is enough, since a shared ScaleNet can have other weights.
    return bool(frozen_backbones)
