"""No Spare Parts: boosting selects the parts that all categories share."""

import logging
import time
import warnings
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from boosting.adaboost import Booster
from boosting.factory import BoosterFactory
from boosting.samplers import SAMPLERS
from lightning_modules.categorization.base import CandidatePoolModule
from lightning_modules.categorization.datasets import TrainingBatch
from partwise.categorization.candidates.selection import extend_selection
from partwise.categorization.heads import BoostedTreesHead, Head
from partwise.errors import InputError, check_argument, format_suggestion
from partwise.features.cache import compute_cache_key
from partwise.runtime.precision import autocast_to
from partwise.scenes import compute_data_fingerprint

PARTS_PER_CATEGORY = 50  # As in the paper
SINGLE_LABEL_GLOBAL_WEIGHT = 1.5
MULTI_LABEL_GLOBAL_WEIGHT = 0.7
DEFAULT_SAMPLER = "max_exploit"

logger = logging.getLogger("partwise")


class PartSharing(CandidatePoolModule):
    """One training step is one boosting round. The defaults are the `categorize` recipe.

    `model` is rebuilt from the booster after each epoch, before each validation, and when training ends.

    Args:
        budget: The maximum total number of parts. With 0, only the global feature is boosted.
        rounds: The number of boosting rounds on the parts.
        fusion: `bootstrap` and `late` boost the global feature first, and add both scores. `bootstrap` starts the parts
            from the resulting sample weights. `none` boosts only the parts.
        global_rounds: The number of boosting rounds on the global feature.
        fusion_power: The exponent that bootstrap fusion applies to the sample weights (Equation 6).
        sampler: Selects each round's candidates: `max_exploit`, `tieu_viola`, `uniform`, `epsilon_greedy`, or the
            import path of a sampler, such as `my_module.my_sampler`.
        max_depth: The depth of each tree.
        num_bins: The maximum number of quantile bins of a response.
        engine: The implementation that grows the trees.
        refit: Finally replace the trees by a logistic model of the selected parts and the global feature. If boosting
            selected fewer than 50 parts for each category, more are added first, within the budget.
        penalty: The L2 penalty of that model.
        global_weight: The scale of the global feature in that model, relative to all parts together. By default, 1.5
            for single-label data and 0.7 for multi-label data, whose objects are often small.
    """

    def __init__(
        self,
        budget: int = 1000,
        rounds: int = 500,
        fusion: Literal["bootstrap", "late", "none"] = "none",
        global_rounds: int = 500,
        fusion_power: float = 0.5,
        sampler: str = DEFAULT_SAMPLER,
        max_depth: int = 2,
        num_bins: int = 32,
        engine: Literal["native", "xgboost"] = "native",
        refit: bool = True,
        penalty: float = 0.1,
        global_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_argument(budget >= 0, "budget", budget, "zero or more")
        check_argument(rounds > 0, "rounds", rounds, "positive")
        check_argument(global_rounds > 0, "global_rounds", global_rounds, "positive")
        check_argument(penalty > 0, "penalty", penalty, "positive")
        check_argument(global_weight is None or global_weight >= 0, "global_weight", global_weight, "zero or more")
        check_argument(isinstance(sampler, str), "sampler", sampler, "a sampler's name or import path")
        if sampler not in SAMPLERS and "." not in sampler:
            raise InputError(
                f"sampler must be one of {', '.join(SAMPLERS)} or an import path such as my_module.my_sampler, "
                f"got {sampler!r}.{format_suggestion(sampler, SAMPLERS)}"
            )
        # This validates the other arguments. Loading a model can call this constructor, so it imports no sampler.
        self._create_booster_factory(DEFAULT_SAMPLER)

        self.global_rounds = global_rounds if fusion != "none" or not budget else 0
        self.total_rounds = self.global_rounds + (rounds if budget else 0)
        self.booster: Booster | None = None
        self._checkpoint_booster_state: dict[str, Tensor] = {}  # Replayed when the booster is created
        self._data_hash = torch.zeros(0, dtype=torch.uint8)
        self._model_round = 0  # The round from which `model` was built
        self._is_model_final = False
        self._boosting_start_seconds = 0.0

    @property
    def uses_parts(self) -> bool:
        return self.hparams["budget"] > 0

    @property
    def completed_rounds(self) -> int:
        if self.booster is None:
            return len(self._checkpoint_booster_state.get("alpha", ()))
        return len(self.booster)

    @property
    def is_finished(self) -> bool:
        return self._model_round >= self.total_rounds

    @property
    def num_global_columns(self) -> int:
        """The number of leading columns of the booster's matrix that are global features."""
        return self.model.representation.extractor.global_feature_dim if self.global_rounds else 0

    def get_extra_state(self) -> dict[str, Tensor]:
        booster_state = self._checkpoint_booster_state if self.booster is None else self.booster.state_dict()
        return booster_state | {"data": self._data_hash}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.booster = None
        self._checkpoint_booster_state = {key: value.cpu() for key, value in state.items()}
        self._data_hash = self._checkpoint_booster_state.pop("data")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["model_round"] = self._model_round

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        booster_round = len(checkpoint["state_dict"]["_extra_state"].get("alpha", ()))
        self._model_round = checkpoint.get("model_round", booster_round)  # Format 1 has no separate count.
        is_resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        if self._model_round < booster_round and not is_resuming:
            warnings.warn(
                f"this checkpoint was saved within an epoch, at round {booster_round}, and its model is from round "
                f"{self._model_round}. Resume training from it, or load one from the end of an epoch or a validation.",
                stacklevel=2,
            )

    def _create_booster_factory(self, sampler: str) -> BoosterFactory:
        hparams = self.hparams
        try:
            return BoosterFactory(
                budget=hparams["budget"] or None,
                max_depth=hparams["max_depth"],
                num_bins=hparams["num_bins"],
                sampler=sampler,
                engine=hparams["engine"],
                fusion="late" if hparams["fusion"] == "none" else hparams["fusion"],
                fusion_power=hparams["fusion_power"],
            )
        except ValueError as error:
            raise InputError(str(error)) from error

    def read_columns(self, batch: TrainingBatch, start: int, stop: int) -> Tensor:
        """Return (stop - start, N) columns of the booster's matrix: the global features, then the responses."""
        global_count = self.num_global_columns
        columns = [batch.global_features.T[:global_count][start:stop]]
        if self.pool is not None and stop > global_count:
            candidate_indices = torch.arange(max(0, start - global_count), stop - global_count)
            columns.append(self.pool.load_responses(candidate_indices))
        return torch.cat(columns)

    def create_booster(self, batch: TrainingBatch) -> Booster:
        """Bin the columns, and return a booster that has run no round."""
        signed_labels = batch.signed_labels.T.cpu()
        # Each category starts with equal total weight on its positive and its negative images.
        positive_counts = (signed_labels > 0).sum(dim=1, keepdim=True)
        negative_counts = (signed_labels < 0).sum(dim=1, keepdim=True)
        initial_weights = 1 / torch.where(signed_labels > 0, positive_counts, negative_counts).clamp_min(1)
        candidate_count = 0 if self.pool is None else len(self.pool)
        return self._create_booster_factory(self.hparams["sampler"]).create_booster(
            partial(self.read_columns, batch),
            self.num_global_columns + candidate_count,
            signed_labels,
            initial_weights,
            num_global=self.num_global_columns,
            global_rounds=self.global_rounds,
            seed=self.seed or 0,
            device=self.device if self.device.type == "cuda" else "cpu",
        )

    def on_fit_start(self) -> None:
        data_fingerprint = compute_data_fingerprint(self.data.train_samples)
        hex_digest = compute_cache_key(data_fingerprint, self.representation_config.fingerprint)
        data_hash = torch.tensor(list(bytes.fromhex(hex_digest)), dtype=torch.uint8)
        if len(self._data_hash) and not torch.equal(self._data_hash, data_hash):
            raise InputError("this PartSharing was trained on other data or features; create a new one")
        self._data_hash = data_hash
        if not self.is_finished:
            self._create_booster_factory(self.hparams["sampler"])  # Report a bad import path before the feature pass.
        super().on_fit_start()
        self._boosting_start_seconds = time.monotonic()

    def run_fit_step(self, batch: TrainingBatch) -> None:
        """Add one tree for each category."""
        if self.booster is None:
            logger.info("Boosting")
            self.booster = self.create_booster(batch)
            self.booster.load_state_dict(self._checkpoint_booster_state)
        if self.completed_rounds >= self.total_rounds:  # Resumed from a checkpoint between the last round and the refit
            return
        stats = self.booster.step()
        num_parts = stats.num_selected if self.completed_rounds > self.global_rounds else 0
        self.log_dict(
            {"train/error": self.booster.compute_training_error(), "train/num_parts": float(num_parts)}, prog_bar=True
        )
        self.log_dict({"train/tree_error": stats.tree_error, "train/explored": float(stats.explored)})

    def on_train_batch_end(self, outputs: Any, batch: TrainingBatch, batch_idx: int) -> None:
        trainer = self.trainer
        if self.completed_rounds >= self.total_rounds:
            trainer.should_stop = True
        is_last_epoch = self.current_epoch + 1 == trainer.max_epochs
        if trainer.should_stop or self.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch):
            self.update_model(batch, is_final=True)
        elif trainer.is_last_batch or self._is_validation_due(batch_idx):
            self.update_model(batch, is_final=False)

    def on_train_end(self) -> None:
        # Early stopping decides after the last batch.
        self.update_model(self.create_training_batch(self.data.train_samples), is_final=True)

    def _is_validation_due(self, batch_index: int) -> bool:
        trainer = self.trainer
        if not trainer.enable_validation:
            return False
        if trainer.val_check_batch is None:  # With a time interval, any step can be followed by a validation.
            return True
        counts_across_epochs = trainer.check_val_every_n_epoch is None
        step_count = self.global_step if counts_across_epochs else batch_index + 1
        return step_count % trainer.val_check_batch == 0

    def update_model(self, batch: TrainingBatch, is_final: bool) -> None:
        """Rebuild `model` from the booster's trees. If `is_final`, apply `refit`."""
        if self.booster is None:
            return
        if self._model_round == self.completed_rounds and (self._is_model_final or not is_final):
            return
        forest = self.booster.get_forest()
        used_columns = forest.get_used_features()
        global_count = self.num_global_columns
        selected_indices = used_columns[used_columns >= global_count] - global_count
        head: Head
        with torch.no_grad(), autocast_to(torch.float32, self.device):
            if is_final and self.hparams["refit"]:
                selected_indices, head = self._refit(batch, selected_indices)
            else:
                global_feature_dim = batch.global_features.shape[1]
                head = BoostedTreesHead.from_forest(forest, global_count, selected_indices, global_feature_dim)
            self.set_parts_and_head(selected_indices, head)
        self._model_round = self.completed_rounds
        self._is_model_final = is_final
        if is_final:
            logger.info("Boosting took %.0f s", time.monotonic() - self._boosting_start_seconds)

    def _refit(self, batch: TrainingBatch, selected_indices: Tensor) -> tuple[Tensor, Head]:
        """Return the extended selection, and a logistic head on it."""
        if self.pool is not None:
            part_count = min(self.hparams["budget"], PARTS_PER_CATEGORY * len(self.model.categories))
            selected_indices = extend_selection(self.pool, batch.signed_labels, selected_indices, part_count)
        global_scale = self.hparams["global_weight"]
        if global_scale is None:
            global_scale = MULTI_LABEL_GLOBAL_WEIGHT if self.model.multi_label else SINGLE_LABEL_GLOBAL_WEIGHT
        head = self.fit_linear_head(
            batch, selected_indices, self.logistic_loss, self.hparams["penalty"], global_scale=global_scale
        )
        return selected_indices, head
