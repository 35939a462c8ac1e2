"""The baselines of No Spare Parts. Each is fitted in one training step."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_modules.categorization.base import CandidatePoolModule, CategorizationModule
from lightning_modules.categorization.datasets import TrainingBatch
from partwise.categorization.candidates.pool import CandidatePool
from partwise.categorization.candidates.selection import select_by_entropy
from partwise.categorization.representation.regions import (
    ContextRegions,
    ObjectRegions,
    RegionProposer,
    get_usable_objects,
)
from partwise.errors import InputError, check_argument


def _check_penalty(penalty: float | None) -> None:
    check_argument(penalty is None or penalty > 0, "penalty", penalty, "positive")


class LinearProbe(CategorizationModule):
    """Logistic regression on the global feature.

    Args:
        penalty: The L2 penalty. By default, it is selected by cross-validation on the training images.
    """

    def __init__(self, penalty: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _check_penalty(penalty)

    def run_fit_step(self, batch: TrainingBatch) -> None:
        selected_indices = torch.zeros(0, dtype=torch.int64)
        head = self.fit_linear_head(batch, selected_indices, self.logistic_loss, self.hparams["penalty"])
        self.set_parts_and_head(selected_indices, head)


class BagOfParts(CandidatePoolModule):
    """Selects parts for each category by entropy, and fits an SVM to all of them (Juneja et al., 2013).

    Args:
        budget: The maximum total number of parts, which is divided equally among the categories.
        kernel: The SVM's kernel on the responses.
        fusion: `early` adds the global feature to the SVM's input.
        max_similarity: A detector is a near-duplicate if its cosine similarity to a better one exceeds this.
        penalty: The L2 penalty. By default, it is selected by cross-validation on the training images.
    """

    def __init__(
        self,
        budget: int = 1000,
        kernel: Literal["linear", "chi2"] = "chi2",
        fusion: Literal["none", "early"] = "none",
        max_similarity: float = 0.5,
        penalty: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_argument(budget > 0, "budget", budget, "positive")
        _check_penalty(penalty)

    def run_fit_step(self, batch: TrainingBatch) -> None:
        assert self.pool is not None
        hparams = self.hparams
        selected_indices = select_by_entropy(
            self.pool, batch.signed_labels, hparams["budget"], hparams["max_similarity"]
        )
        head = self.fit_linear_head(
            batch,
            selected_indices,
            "hinge",
            hparams["penalty"],
            global_scale=1.0 if hparams["fusion"] == "early" else 0.0,
            use_chi2_kernel=hparams["kernel"] == "chi2",
        )
        self.set_parts_and_head(selected_indices, head)


class PartTypes(CandidatePoolModule):
    """The paper's Experiment 1: logistic regression on the global feature and all candidates of one type.

    It needs the training objects' boxes, so its scores are not comparable with those of the other modules.

    Args:
        part_type: A category's `own` objects, the `other` categories' objects, or `context` outside all objects.
        penalty: The L2 penalty.
    """

    def __init__(
        self, part_type: Literal["own", "other", "context"] = "own", penalty: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        _check_penalty(penalty)

    def create_candidate_regions(self) -> RegionProposer:
        if not any(sample.objects for sample in self.data.train_samples):
            raise InputError("PartTypes needs object boxes, and this data has none; use VOC or CUB")
        if self.hparams["part_type"] == "context":
            return ContextRegions(self.model.representation.regions)
        return ObjectRegions()

    def _create_part_mask(self, pool: CandidatePool) -> Tensor | None:
        """Return the (P, C) mask of the candidates that each category may use; None for all."""
        if self.hparams["part_type"] == "context":
            return None
        candidates = pool.candidates
        is_own_rows = []
        for sample_index, object_index in zip(candidates.sample_indices, candidates.region_indices, strict=True):
            object_category = get_usable_objects(pool.samples[sample_index])[object_index].name
            is_own_rows.append([category == object_category for category in self.model.categories])
        is_own = torch.tensor(is_own_rows, device=self.device)
        return is_own if self.hparams["part_type"] == "own" else ~is_own

    def run_fit_step(self, batch: TrainingBatch) -> None:
        assert self.pool is not None
        selected_indices = torch.arange(len(self.pool))
        part_mask = self._create_part_mask(self.pool)
        head = self.fit_linear_head(
            batch, selected_indices, self.logistic_loss, self.hparams["penalty"], part_mask=part_mask
        )
        self.set_parts_and_head(selected_indices, head)
