"""The check that a warm start continues the same fit."""

import zlib
from typing import Any

from boosting.targets import Targets

MUTABLE_ON_RESUME = ("n_rounds", "device", "max_memory_gb", "warm_start", "verbose")
DATA_KEYS = ("X", "y")

FitSignature = dict[str, str]


def compute_fit_signature(
    parameters: dict[str, Any], global_rounds: int, features_checksum: int, targets: Targets
) -> FitSignature:
    """Return everything that determines a fit's trees, as strings. Saved files store the result.

    Args:
        parameters: The classifier's serialized constructor arguments.
        global_rounds: The effective number of global rounds, whose default depends on `n_rounds`.
        features_checksum: Identifies the binned features.
        targets: The labels and sample weights.
    """
    signature = {name: str(value) for name, value in parameters.items() if name not in MUTABLE_ON_RESUME}
    signature["global_rounds"] = str(global_rounds)
    signature["X"] = str(features_checksum)
    weights_checksum = zlib.crc32(targets.initial_weights.data)
    signature["y"] = str(zlib.crc32(targets.signed_labels.data, weights_checksum))
    return signature


def check_same_fit(signature: FitSignature, previous_signature: FitSignature) -> None:
    """Raise a ValueError that names the first entry of `signature` that differs from `previous_signature`."""
    for name, value in signature.items():
        previous_value = previous_signature[name]
        if value == previous_value:
            continue
        difference = "differs from" if name in DATA_KEYS else f"is {value}, but was {previous_value} in"
        raise ValueError(
            f"cannot resume: {name} {difference} the previous fit. Set warm_start=False to fit from scratch."
        )
