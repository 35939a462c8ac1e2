"""Keeping the weights of the best epoch, to be saved as the run's model."""

import logging
import math
from typing import Any, cast

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from torch import Tensor

from experiments.config import Config
from experiments.training.trainer import get_user_callbacks
from lightning_modules.base import GradientModule
from lightning_modules.optimization import infer_metric_mode
from partwise.errors import InputError

logger = logging.getLogger("partwise")


class BestWeights(Checkpoint):
    """Holds a copy of the best weights so far.

    The copy is part of the run's one atomic checkpoint, so no interruption can separate it from its score. As a
    `Checkpoint`, this callback runs after the module's hooks.

    Attributes:
        metric_name: The logged metric that ranks the epochs.
        weights: The result of `GradientModule.copy_weights`, or None before the metric has been logged.
        score: The metric's value for `weights`.
        epoch: The epoch of `weights`, from 1.
    """

    def __init__(self, metric_name: str) -> None:
        self.metric_name = metric_name
        self.weights: dict[str, Tensor] | None = None
        self.score: float | None = None
        self.epoch: int | None = None

    @property
    def state_key(self) -> str:
        return "BestWeights"

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "score": self.score, "epoch": self.epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weights = state_dict["weights"]
        self.score = state_dict["score"]
        self.epoch = state_dict["epoch"]

    def _record_weights(self, pl_module: LightningModule, score: float) -> None:
        self.weights = cast(GradientModule[Any], pl_module).copy_weights()
        self.score = score
        self.epoch = pl_module.current_epoch + 1

    def restore_weights(self, module: GradientModule[Any]) -> None:
        """Load the best weights into `module` after `Trainer.fit`, and finalize its model."""
        if self.weights is None:
            logger.warning("No epoch logged %s, so the model has the last epoch's weights", self.metric_name)
            return
        logger.info("Using the weights of epoch %d, with %s %.4g", self.epoch, self.metric_name, self.score)
        module.to(module.trainer.strategy.root_device)  # Lightning moves it to the CPU at the end of a fit.
        module.restore_weights(self.weights)


class BestMetricWeights(BestWeights):
    """Implements the settings `best_metric` and `best_mode`."""

    def __init__(self, metric_name: str, mode: str | None = None) -> None:
        super().__init__(metric_name)
        self.mode = mode or infer_metric_mode(metric_name)

    def _is_improvement(self, score: float) -> bool:
        if self.score is None:
            return math.isfinite(score)
        return score < self.score if self.mode == "min" else score > self.score

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = cast(GradientModule[Any], pl_module).get_epoch_metric(self.metric_name, "best_metric")
        if score is not None and self._is_improvement(score):
            self._record_weights(pl_module, score)


class BestCheckpointWeights(BestWeights):
    """Copies the weights whenever a user's `ModelCheckpoint`, which must precede it, has saved a new best file."""

    def __init__(self, model_checkpoint: ModelCheckpoint) -> None:
        super().__init__(str(model_checkpoint.monitor))
        self.model_checkpoint = model_checkpoint
        self._previous_score: Tensor | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._previous_score = self.model_checkpoint.best_model_score

    def _follow_checkpoint(self, pl_module: LightningModule) -> None:
        best_score = self.model_checkpoint.best_model_score
        if best_score is None or best_score is self._previous_score:  # An identity check does not wait for the GPU.
            return
        if self._previous_score is None or float(best_score) != float(self._previous_score):
            self._record_weights(pl_module, float(best_score))
        self._previous_score = best_score

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._follow_checkpoint(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._follow_checkpoint(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow_checkpoint(pl_module)


def create_best_weights_callback(config: Config) -> BestWeights | None:
    """Return the callback for `best_metric`, or else for the first monitored `ModelCheckpoint`, or else None."""
    if config.best_metric is not None:
        if config.best_metric.startswith("val/") and not config.data.val_samples:
            raise InputError(f"best_metric={config.best_metric} needs validation data; set data.val_fraction above 0")
        return BestMetricWeights(config.best_metric, config.best_mode)
    if isinstance(config.model, GradientModule):
        for callback in get_user_callbacks(config):
            if isinstance(callback, ModelCheckpoint) and callback.monitor is not None:
                return BestCheckpointWeights(callback)
    return None
