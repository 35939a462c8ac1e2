"""Creating the Trainer of a run."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import ClusterEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from experiments import slurm
from experiments.config import Config
from experiments.training.callbacks import ProgressBar
from experiments.training.distributed import PhaseBarrier, create_ddp_strategy, create_slurm_environment
from experiments.training.progress_writer import ProgressTracker
from experiments.training.run_directory import RunDirectory
from experiments.training.tracking import RunDirectoryLogger, WandbRunLogger
from lightning_modules.step_logging import StepMetricsLogger
from partwise.errors import InputError, check_argument
from partwise.runtime.precision import get_half_dtype


class _SigtermPreservingConnector(_SignalConnector):
    """Keeps the process's SIGTERM handler.

    Lightning's handler only sets a flag that is read between batches, after which it exits with code 0. Under DDP
    it also starts a broadcast in the middle of the other collectives.
    """

    def register_signal_handlers(self) -> None:
        super().register_signal_handlers()
        self._register_signal(signal.SIGTERM, self._original_handlers[signal.SIGTERM])


def _suppress_lightning_logs() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec")
    warnings.filterwarnings("ignore", "Total length of `list`")  # A run without validation data
    warnings.filterwarnings("ignore", ".*no optimizer")  # A categorizer


def _to_list(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]


def get_user_callbacks(config: Config) -> list[Callback]:
    return _to_list(config.trainer["callbacks"])


def _get_user_loggers(config: Config, run: RunDirectory) -> list[Logger]:
    if config.trainer["logger"] is True:
        return [CSVLogger(run.path)]
    return _to_list(config.trainer["logger"])


def _get_precision(config: Config) -> Any:
    """Return the recipe's precision, or mixed precision for gradient descent on a GPU."""
    uses_gpu = config.trainer["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    if config.trainer["precision"] is None and uses_gpu and config.model.automatic_optimization:
        return "bf16-mixed" if get_half_dtype() == torch.bfloat16 else "16-mixed"
    return config.trainer["precision"]


def _check_strategy(trainer: Trainer, strategy: Any) -> None:
    """Reject a strategy that trains in a child process, since this process saves and tests the model."""
    launcher = trainer.strategy.launcher
    uses_child_process = launcher is not None and (launcher.is_interactive_compatible or "spawn" in str(strategy))
    expected = "one that neither spawns nor forks, such as 'ddp'"
    check_argument(not uses_child_process, "trainer.strategy", strategy, expected)


def _instantiate_trainer(arguments: dict[str, Any]) -> Trainer:
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, ValueError, TypeError) as error:
        message = f"trainer: {' '.join(str(error).split())}"
        if slurm.find_parallel_step() is not None and "gpu" in message.lower():
            message += " Each Slurm task must see all GPUs of its node: use --gpus-per-node, not --gpus-per-task."
        raise InputError(message) from error


def _create_distributed_trainer(arguments: dict[str, Any], run: RunDirectory) -> Trainer:
    """Return the Trainer of `arguments`, with this project's DDP strategy and Slurm environment where they apply."""
    plugins = _to_list(arguments["plugins"])
    has_user_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    slurm_environment = None if has_user_environment else create_slurm_environment()
    if slurm_environment is not None:
        arguments = arguments | {"plugins": [*plugins, slurm_environment]}

    trainer = _instantiate_trainer(arguments)
    _check_strategy(trainer, arguments["strategy"])
    is_launched_manually = "NODE_RANK" in os.environ and slurm.find_parallel_step() is None
    if slurm_environment is not None and not is_launched_manually:
        slurm.check_process_layout(trainer.num_devices, trainer.num_nodes)
    if isinstance(trainer.strategy, DDPStrategy) and arguments["strategy"] in ("auto", "ddp"):
        return _instantiate_trainer(arguments | {"strategy": create_ddp_strategy(trainer, run.path)})
    return trainer


def create_trainer(
    config: Config, run: RunDirectory, tracker: WandbRunLogger, callbacks: Sequence[Callback] = ()
) -> Trainer:
    """Return the recipe's Trainer, with the run's loggers and `callbacks` after the recipe's own."""
    _suppress_lightning_logs()
    all_callbacks = [PhaseBarrier(), *get_user_callbacks(config), *callbacks, StepMetricsLogger(), ProgressTracker()]
    for callback in all_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str(run.checkpoint_directory.resolve())  # The default depends on the first logger.
    shows_progress = config.trainer["enable_progress_bar"] is not False and sys.stderr.isatty()
    if shows_progress:
        all_callbacks.append(ProgressBar())

    arguments = dict(config.trainer)
    arguments |= {
        "callbacks": all_callbacks,
        "logger": [*_get_user_loggers(config, run), tracker, RunDirectoryLogger(run.path)],
        "precision": _get_precision(config),
        "default_root_dir": run.path,
        "enable_checkpointing": True,
        "enable_progress_bar": shows_progress,
    }
    trainer = _create_distributed_trainer(arguments, run)
    if not trainer.is_global_zero:
        logging.getLogger("partwise").setLevel(logging.WARNING)
    trainer._signal_connector = _SigtermPreservingConnector(trainer)
    return trainer
