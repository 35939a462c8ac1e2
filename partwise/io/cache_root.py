"""The location of the feature cache and the synthetic datasets. Finding it does not import torch."""

import os
from pathlib import Path

import platformdirs


def get_cache_root() -> Path:
    """Return `$PARTWISE_CACHE`, or the user's cache directory if it is not set."""
    return Path(os.environ.get("PARTWISE_CACHE") or platformdirs.user_cache_dir("partwise")).expanduser()
