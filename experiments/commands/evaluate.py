"""`partwise test`."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from experiments.config import Config, load_config
from experiments.config.schema import GRADIENT_TRAINING_KEYS
from experiments.training.progress_writer import record_progress
from experiments.training.provenance import append_source_hash, compute_source_hash, describe_source_hashes, get_commits
from experiments.training.results import Result, compute_test_metrics, create_result, store_outcomes
from experiments.training.run_directory import RUN_FORMAT, RunDirectory, diff_configs
from experiments.training.tested_samples import exclude_training_images
from experiments.training.tracking import create_tracker
from experiments.training.trainer import create_trainer
from partwise.errors import InputError
from partwise.features.cache import compute_cache_key
from partwise.io.files import write_json

# A test needs neither the hardware nor the loggers of the training, unless it is given them again.
DEFAULT_OVERRIDES = (
    "--trainer.accelerator=auto",
    "--trainer.strategy=auto",
    "--trainer.devices=1",
    "--trainer.num_nodes=1",
    "--trainer.precision=null",
    "--trainer.plugins=null",
    "--trainer.logger=null",
    "--wandb.project=null",
)


def _check_test_time_settings(config: Config, changed_keys: Iterable[str]) -> None:
    allowed_names = config.model.test_time_settings
    for key in changed_keys:
        section, _, name = key.partition(".")
        if section in GRADIENT_TRAINING_KEYS or (section == "model" and name not in allowed_names):
            raise InputError(
                f"{key} is fixed by training; a test can change these of the model's settings: "
                f"{', '.join(allowed_names) or 'none'}"
            )


def evaluate_run(
    run_path: Path, overrides: Sequence[str] = (), output_directory: Path | None = None
) -> tuple[Path, Result | None]:
    """Score a run's saved model on other data or with other test-time settings, leaving the run's result unchanged.

    Returns:
        The output directory, by default a new one in `run_path/tests`, and the result, which is None on DDP ranks
        other than 0.
    """
    start_time = time.monotonic()
    trained_run = RunDirectory(run_path)
    if not trained_run.config_path.exists():
        raise InputError(f"{run_path}: is not a run directory, since it has no config.yaml")
    config = load_config(trained_run.config_path, [*DEFAULT_OVERRIDES, *overrides])
    trained_config = load_config(trained_run.config_path)
    changed_keys = diff_configs(trained_config.flat_settings, config.flat_settings).keys()
    _check_test_time_settings(config, changed_keys)

    exclude_training_images(config, trained_run, trained_config)
    source_hashes = append_source_hash(trained_run.read_source_hashes(), compute_source_hash(config))
    commits = get_commits(config)
    get_fingerprint = cache(partial(config.data.compute_fingerprint, ("test",)))
    data_fingerprint = get_fingerprint(RUN_FORMAT)
    if output_directory is None:
        output_directory = run_path / "tests" / compute_cache_key(config.text, data_fingerprint)[:8]
    test_run = RunDirectory(output_directory)
    if test_run.model_directory.exists():
        raise InputError(f"{output_directory} holds a trained run; choose another --out")
    tracker = create_tracker(config, output_directory, trained_run_path=run_path)
    trainer = create_trainer(config, test_run, tracker)

    config.model.load_model(trained_run.model_directory)
    if "model.scale_run" in changed_keys:
        config.model.replace_scale_model()
    config.model.check_test_data(config.data)

    with ExitStack() as stack:
        if trainer.is_global_zero:
            test_run.check_config(config)
            test_run.check_data(get_fingerprint)
            stack.enter_context(test_run.acquire_lock())
            test_run.write_metadata(config, data_fingerprint, training_image_hashes=[])
            stack.enter_context(record_progress(trainer, output_directory))
            stack.enter_context(tracker)
        metrics = compute_test_metrics(trainer, config)
        if not trainer.is_global_zero:
            return output_directory, None
        result = create_result(config, trainer, metrics, data_fingerprint, time.monotonic() - start_time)
        result |= commits | describe_source_hashes(source_hashes)
        result["trained_run"] = Path(os.path.relpath(run_path.resolve(), output_directory.resolve())).as_posix()
        store_outcomes(test_run, config, metrics)
        write_json(test_run.result_path, result)
        return output_directory, result
