"""`partwise train`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import torch
from lightning import Callback, seed_everything
from torch.optim.lr_scheduler import OneCycleLR

from experiments.config import Config, load_config
from experiments.training.best_weights import create_best_weights_callback
from experiments.training.callbacks import EpochCheckpoint, MetricsWriter
from experiments.training.progress_writer import record_progress
from experiments.training.provenance import append_source_hash, compute_source_hash, describe_source_hashes, get_commits
from experiments.training.results import Result, compute_test_metrics, create_result, store_outcomes
from experiments.training.run_directory import RUN_FORMAT, UNRECORDED_SOURCE_HASH, RunDirectory
from experiments.training.splits import SPLITS, restore_splits
from experiments.training.tracking import create_tracker
from experiments.training.trainer import create_trainer
from experiments.training.weight_files import compute_weight_hashes
from lightning_modules.history import MetricsHistory
from partwise import saving
from partwise.errors import InputError
from partwise.io.files import read_json, write_json

logger = logging.getLogger("partwise")


def _check_run_directory(run: RunDirectory, config: Config) -> None:
    run.check_config(config, allow_more_epochs=True)
    scheduler_config = getattr(config.model, "scheduler_config", None)
    if scheduler_config and issubclass(scheduler_config.scheduler_class, OneCycleLR) and run.is_extended_by(config):
        raise InputError(
            f"trainer.max_epochs cannot be raised, since OneCycleLR's length is fixed; pass --init_from {run.path} "
            "with another --out"
        )


def _initialize_model(config: Config, is_resuming: bool) -> None:
    seed_everything(config.seed, verbose=False)
    config.model.initialize_model(config.data)
    if config.init_from is not None and not is_resuming:  # A resumed run does not need that run to exist.
        config.model.initialize_from(config.init_from)


def _log_sample_counts(config: Config, is_resuming: bool) -> None:
    logger.info(
        "%s: %d training, %d validation and %d test samples",
        "Resuming" if is_resuming else "Starting",
        len(config.data.train_samples),
        len(config.data.val_samples),
        len(config.data.test_samples),
    )


def _warn_if_source_changed(run: RunDirectory, source_hash: str, consequence: str) -> None:
    if run.data_path.exists() and run.read_source_hashes()[-1] not in (source_hash, UNRECORDED_SOURCE_HASH):
        logger.warning("The model code has changed since %s was trained. %s", run.path, consequence)


def _get_validation_metrics(history: MetricsHistory, last_epoch: int | None) -> dict[str, float]:
    """Return the latest value of each validation metric, up to `last_epoch` if that is given."""
    metrics = {}
    for row in history.rows:
        if last_epoch is None or row["epoch"] <= last_epoch:
            metrics.update({key: value for key, value in row.items() if key.startswith("val/")})
    return metrics


def train_recipe(recipe_path: Path, run_path: Path, overrides: Sequence[str] = ()) -> Result | None:
    """Fit, save and test a recipe, resuming an earlier run in `run_path`. DDP ranks other than 0 return None."""
    config = load_config(recipe_path, overrides)
    source_hash = compute_source_hash(config)  # Now, since the files may be edited while the run trains
    commits = get_commits(config)
    run = RunDirectory(run_path)
    history = MetricsHistory()
    best_weights = create_best_weights_callback(config)
    callbacks: list[Callback] = [history, MetricsWriter(history, run.metrics_path)]
    if best_weights is not None:
        callbacks.append(best_weights)
    callbacks.append(EpochCheckpoint(run.checkpoint_path, config.seed))  # Last, to save the others' updated state
    tracker = create_tracker(config, run_path)
    trainer = create_trainer(config, run, tracker, callbacks)

    # Errors in the settings, the data or the weights are raised here, before anything is written.
    _check_run_directory(run, config)
    recorded_data = restore_splits(run, config.data)
    get_fingerprint = cache(partial(recorded_data.compute_fingerprint, SPLITS))
    run.check_data(get_fingerprint)
    if run.is_finished and not run.is_extended_by(config):
        logger.info("%s is finished already", run_path)
        _warn_if_source_changed(run, source_hash, "Choose another --out to train with the current code")
        return dict(read_json(run.result_path)) if trainer.is_global_zero else None
    data_fingerprint = get_fingerprint(RUN_FORMAT)
    _initialize_model(config, is_resuming=run.checkpoint_path.exists())

    with ExitStack() as stack:
        if trainer.is_global_zero:
            stack.enter_context(run.acquire_lock())
            _check_run_directory(run, config)  # Another process may have written it before the lock was taken.
        checkpoint_path = run.find_checkpoint()
        if trainer.is_global_zero:
            run.result_path.unlink(missing_ok=True)  # An extended run is unfinished, before its config changes.
            image_hashes = {sample.digest for sample in [*config.data.train_samples, *config.data.val_samples]}
            weight_hashes = run.read_weight_hashes() | compute_weight_hashes(config)  # A file may be gone by now.
            source_hashes = [source_hash]
            if checkpoint_path is not None and run.data_path.exists():
                _warn_if_source_changed(run, source_hash, "Its result will record both versions")
                source_hashes = append_source_hash(run.read_source_hashes(), source_hash)
            run.write_metadata(config, data_fingerprint, sorted(image_hashes), weight_hashes, source_hashes)
            stack.enter_context(record_progress(trainer, run_path))
            stack.enter_context(tracker)
        _log_sample_counts(config, is_resuming=checkpoint_path is not None)

        trainer.fit(config.model, config.data, ckpt_path=checkpoint_path, weights_only=True)
        if best_weights is not None:
            torch.manual_seed(config.seed)  # Finalizing must not depend on whether the run was resumed.
            best_weights.restore_weights(config.model)
        if trainer.is_global_zero:
            saving.save(config.model.model, run.model_directory)
            logger.info("Saved the model. Testing")
        metrics = compute_test_metrics(trainer, config)
        if not trainer.is_global_zero:
            return None

        store_outcomes(run, config, metrics)
        tracker.log_model(run.model_directory)
        best_epoch = None if best_weights is None else best_weights.epoch
        metrics |= _get_validation_metrics(history, best_epoch)
        result = create_result(config, trainer, metrics, data_fingerprint, history.elapsed_seconds)
        result |= commits | describe_source_hashes(source_hashes)
        if best_epoch is not None:
            result["best_epoch"] = best_epoch
        write_json(run.result_path, result)
        return result
