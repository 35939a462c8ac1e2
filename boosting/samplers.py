"""Samplers choose the columns that a round's trees may use (No Spare Parts, section 3.2 and Experiment 3).

A sampler is a function from the sampler state, `Progress`, to a candidate set, `Offer`. It must be stateless for a
resumed fit to equal an uninterrupted one. It does not have to enforce the budget: once the budget is exhausted, the
trees use the selected columns and the sampler is no longer called.
"""

import math
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

IMPORT_PATH_PATTERN = re.compile(r"\w+(\.\w+)+")


class Progress(NamedTuple):
    """The state that is passed to a sampler.

    Attributes:
        round: Number of completed rounds.
        candidates: (P,) indices of all columns, sorted ascending.
        selected: (S,) indices of the columns that trees have used so far, sorted ascending.
        errors: One value for each round since the last exploring round, which is a round that was offered an unselected
            column. It is the training error of the combined vote of the rounds since then, averaged over the
            categories (Equations 4 and 5).
        rng: Random generator, seeded with the fit's seed and `round`.
    """

    round: int
    candidates: Tensor
    selected: Tensor
    errors: tuple[float, ...]
    rng: np.random.Generator


class Offer(NamedTuple):
    """The candidate set of one round.

    Attributes:
        columns: Indices of the columns that the trees may use. If it is empty, they may use all candidates.
        one_each: If true, each category selects only its best column among `columns`, and the trees are then grown on
            all selected columns.
    """

    columns: Tensor
    one_each: bool = False


Sampler = Callable[[Progress], Offer]


def max_exploit(progress: Progress) -> Offer:
    """Offer the selected columns while the error decreases, and then all candidates for one round."""
    errors = progress.errors
    is_saturated = len(errors) > 1 and errors[-1] >= errors[-2]
    return Offer(progress.candidates if is_saturated else progress.selected)


def tieu_viola(progress: Progress) -> Offer:
    """Let each category select one unselected column in every round."""
    is_selected = torch.isin(progress.candidates, progress.selected)
    return Offer(progress.candidates[~is_selected], one_each=True)


@dataclass(frozen=True)
class Uniform:
    """LazyBoost: offer a new random subset of all candidates, selected or not, in every round.

    Args:
        share: Fraction of the candidates in the subset.
    """

    share: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise ValueError(f"share must be in (0, 1], got {self.share!r}")

    def __call__(self, progress: Progress) -> Offer:
        num_candidates = len(progress.candidates)
        subset_size = math.ceil(self.share * num_candidates)
        sampled_indices = progress.rng.choice(num_candidates, subset_size, replace=False)
        return Offer(progress.candidates[torch.from_numpy(sampled_indices)])


@dataclass(frozen=True)
class EpsilonGreedy:
    """Offer all candidates with probability `epsilon`, and otherwise the selected columns."""

    epsilon: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon <= 1:
            raise ValueError(f"epsilon must be in [0, 1], got {self.epsilon!r}")

    def __call__(self, progress: Progress) -> Offer:
        should_explore = progress.rng.random() < self.epsilon
        return Offer(progress.candidates if should_explore else progress.selected)


SAMPLERS: dict[str, Sampler] = {
    "max_exploit": max_exploit,
    "tieu_viola": tieu_viola,
    "uniform": Uniform(),
    "epsilon_greedy": EpsilonGreedy(),
}


def resolve_sampler(sampler: str | Sampler) -> Sampler:
    """Return the sampler for a key of `SAMPLERS` or an import path. A callable is returned unchanged.

    An import path, such as `my_module.every_tenth_round`, imports its module. Do not pass one that was read from a
    model file.

    Raises:
        ValueError: If `sampler` is neither a key nor the import path of a sampler.
    """
    if isinstance(sampler, str) and sampler in SAMPLERS:
        return SAMPLERS[sampler]

    resolved: object = sampler
    if isinstance(sampler, str) and IMPORT_PATH_PATTERN.fullmatch(sampler):
        try:
            resolved = pkgutil.resolve_name(sampler)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"cannot import sampler {sampler!r}: {error}. Check the name, and that its module is on PYTHONPATH."
            ) from error

    if isinstance(resolved, type):
        raise ValueError(f"sampler must be a function or a callable instance, got the class {sampler!r}")
    if not callable(resolved):
        raise ValueError(
            f"sampler must be one of {list(SAMPLERS)}, a function, or a function's import path such as "
            f"'my_module.my_sampler', got {sampler!r}"
        )
    return resolved
