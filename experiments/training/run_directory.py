"""The files of a run. A run is finished exactly when its directory has `result.json`."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from experiments.config import Config
from experiments.config.schema import GRADIENT_TRAINING_KEYS
from experiments.progress import PROGRESS_FILE_NAME
from experiments.results.bootstrap import REPLICATES_FILE_NAME
from experiments.results.images import OUTCOMES_FILE_NAME
from experiments.settings import flatten_settings, read_settings
from experiments.training.weight_files import BACKBONE_WEIGHTS_KEY, compute_weight_hashes, is_backbone_replaced
from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import TEMPORARY_FILE_GLOB, read_json, write_json, write_text
from partwise.io.images import find_images
from partwise.io.outputs import find_output_files

RUN_FORMAT = 2
UNRECORDED_SOURCE_HASH = "unrecorded"
MAX_EPOCHS_KEY = "trainer.max_epochs"
# Prefixes of the settings that change how a run is monitored or how fast it is, but not what it computes
IGNORED_CONFIG_KEYS = (
    "wandb.",
    "model.cache",
    "data.num_workers",
    "trainer.logger",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.profiler",
)


def diff_configs(stored: dict[str, Any], requested: dict[str, Any]) -> dict[str, str]:
    """Describe each difference between two flat configs that affects the results, by key.

    A class's argument that only one config has is no difference, since versions of Partwise add arguments. Under
    `GRADIENT_TRAINING_KEYS`, a missing key means None.
    """
    differences = {}
    for key in stored | requested:
        is_comparable = (key in stored and key in requested) or key.partition(".")[0] in GRADIENT_TRAINING_KEYS
        if is_comparable and stored.get(key) != requested.get(key) and not key.startswith(IGNORED_CONFIG_KEYS):
            differences[key] = f"{key} is {stored.get(key)!r} there and {requested.get(key)!r} here"
    return differences


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        self.data_path = path / "data.json"
        self.metrics_path = path / "metrics.csv"
        self.result_path = path / "result.json"
        self.checkpoint_directory = path / "checkpoints"
        self.checkpoint_path = self.checkpoint_directory / "last.ckpt"
        self.model_directory = path / "model"
        self.outcome_paths = (path / OUTCOMES_FILE_NAME, path / REPLICATES_FILE_NAME)
        self._report_paths = (path / "analysis.json", path / "ap.csv", *self.outcome_paths)
        self._subdirectories = (self.checkpoint_directory, self.model_directory, path / "examples", path / "figures")

    @property
    def is_finished(self) -> bool:
        return self.result_path.exists()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and hold its lock, or raise `InputError` if another process holds it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"{self.path}: another process is working in this directory") from None
        with lock:
            yield

    def _read_flat_config(self) -> dict[str, Any]:
        return flatten_settings(read_settings(self.config_path))

    def is_extended_by(self, config: Config) -> bool:
        """Return whether `config` has a higher `trainer.max_epochs` than the run in this directory."""
        if not self.config_path.exists():
            return False
        stored_epochs = self._read_flat_config().get(MAX_EPOCHS_KEY)
        requested_epochs = config.flat_settings[MAX_EPOCHS_KEY]
        if not isinstance(stored_epochs, int) or requested_epochs is None:
            return False
        return bool(0 <= stored_epochs < requested_epochs)

    def _check_new_directory(self, config: Config) -> None:
        run_paths = (self.data_path, self.metrics_path, self.result_path, self.path / PROGRESS_FILE_NAME)
        for path in run_paths + self._report_paths + self._subdirectories:
            if path.exists():
                raise InputError(f"{path} is in the way, and is not from a run of Partwise; choose another --out")

        # Readers skip a run directory below data.root, and would skip the user's images with it.
        data_root = config.flat_settings.get("data.root")
        if data_root is not None and self.path.is_dir() and Path(data_root) in self.path.resolve().parents:
            image_paths = find_images(self.path)
            if len(find_output_files(self.path, image_paths)) < len(image_paths):
                raise InputError(f"{self.path} holds images of data.root; choose another --out")

    def read_weight_hashes(self) -> dict[str, str]:
        """Return the `compute_weight_hashes` of the run's start. A test and a run of version 0.1.0 have none."""
        if not self.data_path.exists():
            return {}
        with wrap_read_errors(self.data_path, "data record"):
            return dict(read_json(self.data_path).get("weight_files", {}))

    def read_source_hashes(self) -> list[str]:
        """Return the hash of each version of the model code that has trained the run so far, in order."""
        with wrap_read_errors(self.data_path, "data record"):
            return list(read_json(self.data_path).get("source_hashes") or [UNRECORDED_SOURCE_HASH])

    def _check_weight_files(self, config: Config) -> None:
        """Raise `InputError` if the run has trained on other weights than those now in the files of `config`."""
        has_trained_model = self.is_finished and self.model_directory.exists()
        if not has_trained_model and not self.checkpoint_path.exists():
            return
        stored_hashes = self.read_weight_hashes()
        current_hashes = compute_weight_hashes(config)
        changed_keys = [key for key, value in current_hashes.items() if stored_hashes.get(key, value) != value]
        is_backbone_unrecorded = has_trained_model and BACKBONE_WEIGHTS_KEY not in stored_hashes
        if is_backbone_unrecorded and is_backbone_replaced(config, self.model_directory):
            changed_keys.append(BACKBONE_WEIGHTS_KEY)
        if changed_keys:
            key = changed_keys[0]
            raise InputError(
                f"{self.path}: the weights in {key} ({config.flat_settings[key]}) have changed since this run began; "
                "restore them or choose another --out"
            )

    def check_config(self, config: Config, allow_more_epochs: bool = False) -> None:
        """Raise `InputError` if the directory has a run with other settings or weights, or foreign files in its way."""
        if not self.config_path.exists():
            self._check_new_directory(config)
            return

        stored_settings = self._read_flat_config()
        is_users_recipe = not self.data_path.exists() and self.config_path.read_bytes() != config.text.encode()
        if "model.class_path" not in stored_settings or is_users_recipe:
            raise InputError(f"{self.config_path} is not from a run of Partwise; choose another --out")
        differences = diff_configs(stored_settings, config.flat_settings)
        if allow_more_epochs and self.is_extended_by(config):
            del differences[MAX_EPOCHS_KEY]
        if differences:
            first_difference = next(iter(differences.values()))
            raise InputError(f"{self.path} holds a run with another config ({first_difference}); choose another --out")
        self._check_weight_files(config)

    def check_data(self, compute_fingerprint: Callable[[int], str]) -> None:
        """Raise `InputError` if the run began on other data.

        Args:
            compute_fingerprint: Maps a run format to the current data's fingerprint in that format.
        """
        if not self.data_path.exists():
            return
        stored = read_json(self.data_path)
        with wrap_read_errors(self.data_path, "data record"):
            stored_format = stored.get("format", 1)
            stored_fingerprint = stored["fingerprint"]
            if stored_format > RUN_FORMAT:
                raise ValueError(f"it has format {stored_format}; upgrade Partwise")
        if stored_fingerprint != compute_fingerprint(stored_format):
            raise InputError(f"{self.path}: the data has changed since this run began; choose another --out")

    def read_training_image_hashes(self) -> set[str]:
        with wrap_read_errors(self.data_path, "data record"):
            return set(read_json(self.data_path)["training_images"])

    def write_metadata(
        self,
        config: Config,
        data_fingerprint: str,
        training_image_hashes: Sequence[str],
        weight_hashes: Mapping[str, str] | None = None,
        source_hashes: Sequence[str] = (),
    ) -> None:
        """Record the run's settings, data and code, and delete the temporary files that a killed process left."""
        for directory in (self.path, *self._subdirectories):
            for temporary_path in directory.glob(TEMPORARY_FILE_GLOB):
                temporary_path.unlink()
        write_text(self.config_path, config.text)
        data_record = {
            "format": RUN_FORMAT,
            "fingerprint": data_fingerprint,
            "training_images": training_image_hashes,
            "groups_copies": config.data.groups_copies,
            "weight_files": weight_hashes or {},
            "source_hashes": source_hashes,
        }
        write_json(self.data_path, data_record)

    def find_checkpoint(self) -> Path | None:
        """Return the path of the checkpoint to resume from, after verifying its checksums."""
        if not self.checkpoint_path.exists():
            return None
        with (
            wrap_read_errors(self.checkpoint_path, "checkpoint (delete it to train from scratch)"),
            zipfile.ZipFile(self.checkpoint_path) as archive,
        ):
            if archive.testzip() is not None:
                raise ValueError("it is damaged")
        return self.checkpoint_path
