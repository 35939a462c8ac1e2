"""The hash by which a run notices that its data has changed."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any


def compute_data_fingerprint(samples: Iterable[Any]) -> str:
    """Hash the images, annotations and occlusions of `samples`. Their file paths do not count."""
    fields = [sample.fingerprint_fields for sample in samples]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
