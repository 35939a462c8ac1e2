"""Testing a run's model, and the contents of `result.json`."""

import importlib.metadata
import math
import os
import platform
from typing import Any

import torch
from lightning import Trainer

from experiments.config import Config
from experiments.results.bootstrap import write_replicates
from experiments.results.images import write_outcomes
from experiments.results.resampling import compute_replicates
from experiments.training.model_cost import count_parameters, measure_inference_ms
from experiments.training.run_directory import RUN_FORMAT, RunDirectory
from experiments.training.tested_samples import describe_samples
from lightning_modules import FasterRCNN
from lightning_modules.categorization.base import CategorizationModule
from partwise.metrics.outcomes import Outcomes, compute_metrics
from partwise.scenes import DetectionSample

LOGGED_METRIC_TOLERANCE = 1e-6  # Lightning logs in float32.
RECORDED_PACKAGES = ("partwise", "torch", "lightning", "timm", "numpy")

Result = dict[str, Any]


def compute_test_metrics(trainer: Trainer, config: Config) -> dict[str, float]:
    """Run `Trainer.test`, which also passes the figures to the loggers, and return its metrics sorted by name."""
    metrics_by_loader = trainer.test(config.model, config.data, verbose=False)
    return dict(sorted(metrics_by_loader[0].items())) if metrics_by_loader else {}


def store_outcomes(run: RunDirectory, config: Config, metrics: dict[str, float]) -> None:
    """Write the outcomes of the test that has just ended, and the replicates of those `metrics` that follow from them.

    A subclass's evaluator may have no outcomes, or may compute a metric in its own way.
    """
    for path in run.outcome_paths:
        path.unlink(missing_ok=True)
    outcomes = getattr(getattr(config.model, "evaluator", None), "outcomes", None)
    if not isinstance(outcomes, Outcomes):
        return
    samples = config.data.test_samples
    records_by_id = {
        sample.id if isinstance(sample, DetectionSample) else index: record
        for index, (sample, record) in enumerate(zip(samples, describe_samples(samples, config.data.root), strict=True))
    }
    sample_ids = outcomes.sample_ids.tolist()
    if not sample_ids or not records_by_id.keys() >= set(sample_ids):
        return
    records = [records_by_id[sample_id] for sample_id in sample_ids]
    write_outcomes(run.path, outcomes, records)

    recomputed_metrics = compute_metrics(outcomes)
    replicates = {
        key: entry
        for key, entry in compute_replicates(outcomes, [record.source_id for record in records]).items()
        if math.isclose(metrics.get(key, math.nan), recomputed_metrics[key], rel_tol=LOGGED_METRIC_TOLERANCE)
    }
    if replicates:
        write_replicates(run.path, replicates)


def _get_versions() -> dict[str, str]:
    package_versions = {name: importlib.metadata.version(name) for name in RECORDED_PACKAGES}
    return {"python": platform.python_version(), **package_versions}


def _describe_hardware(trainer: Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": trainer.world_size,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
    }


def create_result(
    config: Config, trainer: Trainer, metrics: dict[str, float], data_fingerprint: str, elapsed_seconds: float
) -> Result:
    result = {
        "format": RUN_FORMAT,
        "metrics": metrics,
        "data_fingerprint": data_fingerprint,
        "test_fingerprint": config.data.compute_fingerprint(("test",), RUN_FORMAT),
        "seconds": elapsed_seconds,
        "num_parts": len(getattr(config.model.model, "parts", ())),
        "synthetic": config.data.synthetic,
        **count_parameters(config.model.model),
    }
    inference_ms = measure_inference_ms(trainer, config.model, config.data.test_samples)
    if inference_ms is not None:
        result["inference_ms"] = inference_ms
    if isinstance(config.model, FasterRCNN):
        result["scale"] = None
    elif not isinstance(config.model, CategorizationModule):
        result["scale"] = "true" if config.flat_settings.get("model.true_scale") else "predicted"
    return result | {"versions": _get_versions(), "hardware": _describe_hardware(trainer)}
