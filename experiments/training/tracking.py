"""A run's loggers: Weights & Biases, offline unless the user names a project, and the run directory."""

import logging
import os
import sys
import traceback
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment

from experiments.config import Config, WandbSettings
from experiments.settings import flatten_settings, read_settings
from experiments.training.provenance import get_commits
from experiments.training.run_directory import RunDirectory
from experiments.training.wandb_settings import (
    OFFLINE_MODES,
    get_user_setting,
    import_wandb,
    normalize_environment,
    resolve_destination,
)
from partwise.errors import InputError
from partwise.features.cache import compute_cache_key
from partwise.io.files import write_text

STEP_METRIC = "trainer/global_step"  # The x-axis of the curves, since W&B's own step counts the calls of `log`
AGENT_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")  # `wandb agent` sets these for a trial.
CONNECT_TIMEOUT_SECONDS = 20
RETEST_TAG = "retest"
# Replaces an address that a library would contact without being asked to. No server can listen on port 0.
DISABLED_ENDPOINT_URL = "http://127.0.0.1:0"

logger = logging.getLogger("partwise")


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())


@contextmanager
def _warn_on_upload_failure(description: str) -> Iterator[None]:
    """Online, an artifact waits for the server, whose failure must not cost the run its result."""
    try:
        yield
    except Exception as error:
        logger.warning("W&B did not accept %s: %s", description, _format_error(error))


def _get_console_settings() -> dict[str, Any]:
    """Record stdout and stderr, or only the log messages on a terminal, where a progress bar floods stderr."""
    if get_user_setting("console") is not None:
        return {}
    if sys.stderr.isatty():
        return {"console": "off", "capture_loggers": {logger.name: "INFO"}}
    return {"console": "wrap"}


def _get_run_name(configured_name: str | None, run_path: Path) -> str:
    return configured_name or os.environ.get("WANDB_NAME") or run_path.resolve().name


class WandbRunLogger(WandbLogger):
    """A `WandbLogger` with one W&B run per run directory, however often that is resumed.

    The run starts on first use, or on entering the logger as a context manager, and leaving that finishes it.

    Args:
        run_path: The run directory.
        settings: The recipe's `wandb` section.
        flat_config: The run's config. Its `commit` is also recorded as the run's Git commit.
        job_type: `train` or `test`. `WANDB_JOB_TYPE` overrides it.
        tags: Added to those of `WANDB_TAGS`.
    """

    def __init__(
        self,
        run_path: Path,
        settings: WandbSettings,
        flat_config: dict[str, Any],
        job_type: str = "train",
        tags: tuple[str, ...] = (),
    ) -> None:
        self._destination = resolve_destination(settings.project, settings.entity)
        self._run_path = run_path.resolve()
        self._wandb_directory = self._run_path / "wandb"
        self._run_id_path = self._wandb_directory / "run-id"
        self._tags = tags
        self._run_arguments: dict[str, Any] = {
            "dir": self._run_path,
            "name": _get_run_name(settings.name, run_path),
            "project": self._destination.project,
            "entity": self._destination.entity,
            "group": settings.group,
            "job_type": os.environ.get("WANDB_JOB_TYPE") or job_type,
            "config": flat_config | settings.factors,
        }
        super().__init__(self._run_arguments["name"], self._run_path, project=self._destination.project)

    def _get_run_id(self) -> str:
        if all(name in os.environ for name in AGENT_VARIABLES):
            return os.environ["WANDB_RUN_ID"]
        if not self._run_id_path.exists():
            write_text(self._run_id_path, uuid.uuid4().hex[:12])
        return self._run_id_path.read_text(encoding="utf-8")

    def _start_run(self, mode: str) -> Any:
        wandb = import_wandb()
        settings = wandb.Settings(
            mode=mode,
            silent=True,
            git_commit=self._run_arguments["config"].get("commit"),
            init_timeout=float(get_user_setting("init_timeout") or CONNECT_TIMEOUT_SECONDS),
            console_multipart=self._run_id_path.exists(),  # A resumed run would replace the earlier output.log.
            x_transaction_log_flush_interval=1,  # A killed run loses at most a second of history.
            x_stats_coreweave_metadata_base_url=DISABLED_ENDPOINT_URL,
            **_get_console_settings(),
        )
        # An offline run stores `resume`, which makes `wandb sync` append it to the history that the server has.
        run_id = self._get_run_id()
        return wandb.init(id=run_id, resume="allow", reinit="create_new", settings=settings, **self._run_arguments)

    def _start_online_run(self) -> Any:
        wandb = import_wandb()
        try:
            if not wandb.login(prompt=False, verify=False):
                raise wandb.Error("not logged in; run `wandb login`")
            run = self._start_run(self._destination.mode)
        except wandb.Error as error:
            logger.warning(
                "W&B is not online (%s). Recording offline; upload the run later with `wandb sync %s`",
                _format_error(error),
                self._wandb_directory,
            )
            return self._start_run("offline")
        logger.info("Tracking at %s", run.url)
        return run

    def _start_offline_run(self) -> Any:
        mode = self._destination.mode
        if self._destination.is_requested:
            logger.info("Nothing is uploaded, since WANDB_MODE or W&B's settings file sets the mode to %s", mode)
        return self._start_run(mode)

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The W&B run. Lightning's own property would reuse any active run, and prompt for a login."""
        if self._experiment is None:
            os.environ.setdefault("WANDB_DATA_DIR", str(self._wandb_directory / "staging"))
            normalize_environment()
            is_offline = self._destination.mode in OFFLINE_MODES
            try:
                run = self._start_offline_run() if is_offline else self._start_online_run()
            except (import_wandb().Error, ValueError) as error:
                raise InputError(f"cannot start W&B; check its settings: {_format_error(error)}") from error
            if self._tags:
                run.tags = (*(run.tags or ()), *self._tags)
            run.define_metric("*", step_metric=STEP_METRIC)
            self._experiment = run
        return self._experiment

    def log_hyperparams(self, params: Any) -> None:
        """Do nothing: the config has them as `model.NAME`, and their bare names may be a sweep's factors."""

    def log_table(self, key: str, *args: Any, **kwargs: Any) -> None:
        with _warn_on_upload_failure(f"the table {key}"):
            super().log_table(key, *args, **kwargs)

    def log_model(self, model_directory: Path) -> None:
        """Log a saved model as an artifact that refers to its files without copying them."""
        with _warn_on_upload_failure("the model"):
            artifact = import_wandb().Artifact(f"model-{self.experiment.id}", "model")
            artifact.add_dir(str(model_directory), skip_cache=True, policy="immutable")
            self.experiment.log_artifact(artifact)

    def __enter__(self) -> Self:
        _ = self.experiment  # A failed login is reported before any training.
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:  # It is printed only after the run has finished.
            is_expected = isinstance(error, InputError) or not isinstance(error, Exception)
            format_exception = traceback.format_exception_only if is_expected else traceback.format_exception
            self.experiment.write_logs("".join(format_exception(error)))
        self.experiment.finish(exit_code=0 if error is None else 1)


def _get_retest_label(run_path: Path, trained_run_path: Path) -> str:
    """Return a label that no other test of the run in `trained_run_path` has. Both paths are absolute."""
    if run_path.parent == trained_run_path / "tests":
        return run_path.name
    path_hash = compute_cache_key(str(run_path))[:6]
    return path_hash if run_path.name == trained_run_path.name else f"{run_path.name}-{path_hash}"


def create_tracker(config: Config, run_path: Path, trained_run_path: Path | None = None) -> WandbRunLogger:
    """Return the W&B logger of the training in `run_path`, or of a test of the run in `trained_run_path`."""
    flat_config = config.flat_settings
    if get_user_setting("disable_git") is None:
        flat_config = flat_config | get_commits(config)
    if trained_run_path is None:
        return WandbRunLogger(run_path, config.wandb, flat_config)

    stored_name = flatten_settings(read_settings(RunDirectory(trained_run_path).config_path)).get("wandb.name")
    trained_name = _get_run_name(stored_name, trained_run_path)
    flat_config = flat_config | {"trained_run": trained_name}
    if config.wandb.name not in (None, stored_name):  # The user or a sweep has named this test.
        return WandbRunLogger(run_path, config.wandb, flat_config, "test")
    label = _get_retest_label(run_path.resolve(), trained_run_path.resolve())
    settings = replace(config.wandb, name=f"{trained_name}/test-{label}")
    return WandbRunLogger(run_path, settings, flat_config, "test", tags=(RETEST_TAG,))


class RunDirectoryLogger(Logger):
    """Makes the run directory a `log_dir`, into which the module writes its figures and examples.

    It ignores metrics, because `metrics.csv` is written from the checkpointed history.
    """

    def __init__(self, run_path: Path) -> None:
        super().__init__()
        self._run_path = run_path

    @property
    def name(self) -> str:
        return self._run_path.name

    @property
    def version(self) -> None:
        return None

    @property
    def log_dir(self) -> str:
        return str(self._run_path)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        return None

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        return None
