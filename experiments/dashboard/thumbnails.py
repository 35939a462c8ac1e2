"""Thumbnails of test images. Runs store no pixels, so they are read from the dataset once, and then cached."""

import hashlib
import io
import json
import logging
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from experiments.dashboard.images import to_data_url
from experiments.results.images import SampleKey
from experiments.results.runs import Run
from partwise.errors import InputError, wrap_read_errors
from partwise.io.cache_root import get_cache_root
from partwise.io.files import read_json, write_json

JPEG_QUALITY = 75
CLASS_PACKAGE_PATTERN = re.compile(r'class_path": "(\w+)\.')
STOCK_PACKAGES = {"datamodules", "lightning_modules", "partwise", "lightning", "torch", "torchvision"}

Thumbnail = dict[str, Any]  # Its data `url`, and the `size` of the full image

logger = logging.getLogger("partwise")


def _get_cache_path(run: Run, sample_key: SampleKey) -> Path:
    identity = json.dumps([run.record.result.get("test_fingerprint"), sample_key])
    return get_cache_root() / "thumbnails" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"


def _select_readable_run(runs: Sequence[Run]) -> Run:
    """Return a run whose dataset exists, and whose config imports none of the user's code."""
    allowed_packages = STOCK_PACKAGES | sys.modules.keys()
    stock_runs = [
        run
        for run in runs
        if set(CLASS_PACKAGE_PATTERN.findall(json.dumps(run.record.config, default=str))) <= allowed_packages
    ]
    if not stock_runs:
        raise InputError("The dashboard does not import the custom classes of these runs.")
    for run in stock_runs:
        if run.is_synthetic or Path(str(run.record.config.get("data.root"))).exists():
            return run
    raise InputError(f"The dataset {stock_runs[0].record.config.get('data.root')} was not found.")


def _read_thumbnails(run: Run, sample_keys: Sequence[SampleKey]) -> dict[SampleKey, Thumbnail]:
    logger.info("Reading %d test images of %s for the dashboard", len(sample_keys), run.name)
    # These import torch, which takes seconds.
    from experiments.training.tested_samples import load_sample_image, load_tested_samples
    from lightning_modules.report_files import create_thumbnail

    thumbnails = {}
    with wrap_read_errors(run.directory, "run's test data"):
        samples = load_tested_samples(run.directory)
        for sample_key in sample_keys:
            image = load_sample_image(samples[sample_key])
            buffer = io.BytesIO()
            create_thumbnail(image).save(buffer, "JPEG", quality=JPEG_QUALITY)
            thumbnails[sample_key] = {"url": to_data_url(buffer.getvalue()), "size": image.size}
    return thumbnails


def load_thumbnails(runs: Sequence[Run], sample_keys: Sequence[SampleKey]) -> tuple[dict[SampleKey, Thumbnail], str]:
    """Return the thumbnails of `sample_keys` of the test set of `runs`, and the reason if some are missing."""
    thumbnails = {}
    for sample_key in sample_keys:
        with suppress(InputError):
            thumbnails[sample_key] = read_json(_get_cache_path(runs[0], sample_key))
    missing_keys = [sample_key for sample_key in sample_keys if sample_key not in thumbnails]
    if not missing_keys:
        return thumbnails, ""
    try:
        thumbnails |= _read_thumbnails(_select_readable_run(runs), missing_keys)
    except InputError as error:
        return thumbnails, str(error)
    with suppress(OSError):  # The cache may be read-only.
        for sample_key in missing_keys:
            write_json(_get_cache_path(runs[0], sample_key), thumbnails[sample_key])
    return {sample_key: thumbnails[sample_key] for sample_key in sample_keys}, ""
