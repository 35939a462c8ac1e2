"""The model lifecycle and evaluation loop that all of Partwise's LightningModules share."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from lightning import Callback, LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_modules.history import MetricsHistory, find_history
from lightning_modules.hyperparameters import convert_to_json_types, get_init_parameters
from lightning_modules.optimization import (
    OptimizerConfig,
    ParameterGroup,
    SchedulerConfig,
    SchedulerInterval,
    check_learning_rate_source,
    create_optimizer,
)
from lightning_modules.report import Report
from lightning_modules.report_logging import log_report
from lightning_modules.weight_transfer import transfer_weights
from partwise import saving
from partwise.errors import InputError, format_suggestion
from partwise.runtime.progress import track_task
from partwise.saving.builders import get_class_path
from partwise.visualization import charts

LIGHTNING_LOG_INTERVAL_STEPS = 50  # The default of `Trainer.log_every_n_steps`

logger = logging.getLogger("partwise")


class Evaluator(Protocol):
    def compute(self, stage: str) -> dict[str, float]: ...


class PartwiseModule[M: saving.Model](LightningModule, saving.ModelBuilder):
    """A shell around a plain `model`, whose shape depends on the data.

    `model` is set in one of three ways: by `initialize_model` when fitting starts, by `load_model`, or from a
    checkpoint. The constructor arguments of subclasses become `hparams`.

    Attributes:
        test_time_settings: The constructor arguments that may differ between training and testing.
    """

    model: M
    evaluator: Any
    test_time_settings: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()
        convert_to_json_types(self.hparams)
        frame = inspect.currentframe()
        assert frame is not None
        self._init_args = collect_init_args(frame, [], classes=(PartwiseModule,))[-1]  # Of the outermost constructor
        convert_to_json_types(self._init_args)

    @property
    def has_model(self) -> bool:
        return "model" in self._modules

    @property
    def data(self) -> Any:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if datamodule is None:
            raise InputError(f"{type(self).__name__} needs a DataModule such as PartData, which names the classes")
        return datamodule

    def create_model(self, source: Any) -> M:
        """Return the network. Override this to change its architecture, starting from `super().create_model(source)`.

        Args:
            source: The DataModule when training starts, or a `SavedModel` when a trained model is loaded. An override
                must build the same architecture in both cases, so it takes its shapes from the stock network.
        """
        if isinstance(source, saving.SavedModel):
            return cast(M, saving.build_stock_model(source.spec))
        return self.create_initial_model(source)

    def create_initial_model(self, data: Any) -> M:
        """Return the untrained stock network for `data`."""
        raise NotImplementedError

    def initialize_model(self, data: Any) -> None:
        """Create the untrained `model`, and record in it the class that must rebuild it."""
        model: Any = self.create_model(data)
        cls = type(self)
        if not cls.__module__.startswith("lightning_modules."):
            overrides_create_model = cls.create_model is not PartwiseModule.create_model
            model.builder = saving.BuilderRecord(get_class_path(cls), self._init_args, overrides_create_model)
        self.set_model(model)

    def load_model(self, path: str | Path) -> None:
        """Set `model` to the trained network in a run directory or a model directory."""
        self.set_model(cast(M, saving.load_model(path)))

    def set_model(self, model: M) -> None:
        self.model = model

    def check_test_data(self, data: Any) -> None:
        """Raise `InputError` if `model` cannot be scored on `data`."""

    def create_evaluator(self) -> Evaluator:
        raise NotImplementedError

    def evaluate_batch(self, batch: Any, evaluator: Any) -> None:
        raise NotImplementedError

    def prepare_inference(self, sample: Any) -> Callable[[], Any] | None:
        """Return a function that runs the whole network on the pixels of a test `sample`, to be timed.

        It must not read cached features. With None, a run records no inference time.
        """
        return None

    def create_report(self) -> Report:
        """Return the figures and examples of the test that has just ended."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        if stage == "fit" and not self.has_model:
            self.initialize_model(self.data)
        trainer: Any = self.trainer
        if not self.automatic_optimization and trainer.log_every_n_steps == LIGHTNING_LOG_INTERVAL_STEPS:
            trainer.log_every_n_steps = 1  # A step is a boosting round, and the curves show each one.

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        needs_history = self.trainer.loggers and find_history(self.trainer) is None
        return [MetricsHistory()] if needs_history else []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def require_model(self) -> None:
        if not self.has_model:
            raise InputError(f"this {type(self).__name__} is untrained: fit it, or load a checkpoint")

    def _get_omitted_state(self) -> dict[str, Tensor]:
        """Return the backbone weights that a checkpoint omits, as a saved model does."""
        saved_keys = saving.get_saved_state_dict(self.model).keys()
        return {f"model.{key}": value for key, value in self.model.state_dict().items() if key not in saved_keys}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["partwise"] = saving.get_model_spec(self.model)
        for key in self._get_omitted_state():
            del checkpoint["state_dict"][key]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        spec = checkpoint["partwise"]
        if not self.has_model:
            self.set_model(cast(M, saving.build_model(spec)))
        state_dict = saving.migrate_state_dict(checkpoint["state_dict"], spec, prefix="model.")
        checkpoint["state_dict"] = self._get_omitted_state() | state_dict

    def _start_evaluation(self) -> None:
        self.require_model()
        self.evaluator = self.create_evaluator()

    def _log_metrics(self, stage: str) -> None:
        for key, value in self.evaluator.compute(stage).items():
            # All ranks hold the same value, which `max` passes on without rounding.
            self.log(key, value, prog_bar=key == "val/mAP", sync_dist=True, reduce_fx="max")

    def on_validation_epoch_start(self) -> None:
        self._start_evaluation()

    def validation_step(self, batch: Any) -> None:
        self.evaluate_batch(batch, self.evaluator)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_start(self) -> None:
        self._start_evaluation()

    def test_step(self, batch: Any) -> None:
        self.evaluate_batch(batch, self.evaluator)

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def on_test_end(self) -> None:
        """Pass the report to the Trainer's loggers. Without a logger, it is not created."""
        if not self.trainer.is_global_zero or not self.loggers:
            return
        report = self.create_report()
        history = find_history(self.trainer)
        boosting_rows = [row for row in history.rows if "train/error" in row] if history else []
        if boosting_rows:
            report.figures["curves.png"] = charts.draw_curves(boosting_rows)
        log_report(self.trainer.loggers, report, self.trainer.callback_metrics, self.global_step)


class GradientModule[M: saving.Model](PartwiseModule[M]):
    """A module that is trained by gradient descent.

    Attributes:
        has_initial_weights: True if `model` was copied from a trained model with the same parts. Data statistics
            that would be fitted when training starts are then kept.
        optimizer_config: Set by `set_optimizer`.
        scheduler_config: Set by `set_lr_scheduler`.
    """

    has_initial_weights = False
    optimizer_config: OptimizerConfig | None = None
    scheduler_config: SchedulerConfig | None = None
    _initial_weights_path: str | Path | None = None
    _finalized_step = -1
    _validated_epoch = -1

    def initialize_from(self, path: str | Path) -> None:
        """Start training from the weights in a run directory or a model directory.

        With the same parts, all weights are copied. With other parts, those that do not depend on the parts are.
        """
        self._initial_weights_path = path
        if self.has_model:
            self._copy_initial_weights(path)

    def initialize_model(self, data: Any) -> None:
        super().initialize_model(data)
        if self._initial_weights_path is not None:
            self._copy_initial_weights(self._initial_weights_path)

    def _copy_initial_weights(self, path: str | Path) -> None:
        source_model = saving.load_model(path)
        excluded_prefixes = ("scale.",) if self.hparams.get("scale_run") else ()  # That setting has priority.
        try:
            self.has_initial_weights = transfer_weights(source_model, self.model, excluded_prefixes)
        except InputError as error:
            raise InputError(f"cannot start from {path}: {error}") from error
        if self.has_initial_weights:
            self.copy_model_attributes(cast(M, source_model))

    def copy_model_attributes(self, source_model: M) -> None:
        """Copy into `model` whatever the weights of `source_model` depend on, other than its tensors."""

    def get_parameter_groups(self) -> Iterable[ParameterGroup]:
        """Return the groups that have their own learning rate. Other trainable parameters get the first group's."""
        raise NotImplementedError

    def set_optimizer(self, optimizer_class: type[Optimizer], **init_args: Any) -> None:
        """Train with `optimizer_class(parameter_groups, **init_args)` instead of AdamW.

        `lr` applies to the first parameter group, and the others keep their ratios to it. Every other argument
        applies to all groups.
        """
        config = OptimizerConfig(optimizer_class, init_args)
        config.validate()
        check_learning_rate_source(config, self.scheduler_config)
        decay_parameter = get_init_parameters(type(self)).get("weight_decay")
        has_custom_decay = decay_parameter is not None and self.hparams["weight_decay"] != decay_parameter.default
        if has_custom_decay and not config.uses_group_weight_decay:
            logger.warning(
                "model.weight_decay=%s is not used with this optimizer, whose own weight_decay applies to all groups",
                self.hparams["weight_decay"],
            )
        self.optimizer_config = config

    def set_lr_scheduler(
        self, scheduler_class: type[LRScheduler], interval: SchedulerInterval | None = None, **init_args: Any
    ) -> None:
        """Train with `scheduler_class(optimizer, **init_args)` instead of the warmup and cosine decay.

        Args:
            scheduler_class: A subclass of `LRScheduler`.
            interval: When to step it. The default is `step` for OneCycleLR and CyclicLR, and `epoch` for the others.
            init_args: Its arguments. ReduceLROnPlateau also takes `monitor`, the name of a logged metric.
        """
        config = SchedulerConfig.from_arguments(scheduler_class, init_args, interval)
        check_learning_rate_source(self.optimizer_config, config)
        self.scheduler_config = config

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return create_optimizer(self, self.get_parameter_groups(), self.optimizer_config, self.scheduler_config)

    def get_epoch_metric(self, name: str, setting_name: str) -> float | None:
        """Return the metric `name` at the end of a training epoch, or None if it needs a validation and had none.

        Args:
            name: A logged key, such as `val/mAP`.
            setting_name: The setting that gave `name`, for the error message.
        """
        if name.startswith("val/"):
            if not self.data.val_samples:
                raise InputError(f"{setting_name}={name} needs validation data; set data.val_fraction above 0")
            if self._validated_epoch != self.current_epoch:
                return None
        metrics = self.trainer.callback_metrics
        if name not in metrics:
            raise InputError(f"{setting_name} must be a logged metric, got {name!r}.{format_suggestion(name, metrics)}")
        return float(metrics[name])

    def _step_plateau_scheduler(self) -> None:
        """Lightning would step it after the epoch's checkpoint, so a resumed run would miss that step."""
        if self.scheduler_config is None or self.scheduler_config.monitor is None:
            return
        value = self.get_epoch_metric(self.scheduler_config.monitor, "lr_scheduler.monitor")
        if value is not None:
            self.trainer.lr_scheduler_configs[0].scheduler.step(value)  # type: ignore[arg-type]

    def finalize_model(self) -> None:
        """Fit whatever depends on the trained weights. It runs in evaluation mode, before the last checkpoint."""

    def finalize_model_once(self) -> None:
        if self._finalized_step == self.global_step:
            return
        self._finalized_step = self.global_step
        was_training = self.model.training
        self.model.eval()
        with track_task("Calibrating"):
            self.finalize_model()
        self.model.train(was_training)

    def copy_weights(self) -> dict[str, Tensor]:
        """Return a CPU copy of the module's state, without the frozen backbone weights that a checkpoint omits."""
        omitted_keys = self._get_omitted_state().keys()
        return {key: value.to("cpu", copy=True) for key, value in self.state_dict().items() if key not in omitted_keys}

    def restore_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load the result of `copy_weights`, or a checkpoint's `state_dict`, and run `finalize_model` on it."""
        self.load_state_dict(self._get_omitted_state() | dict(state_dict))
        self._finalized_step = -1
        self.finalize_model_once()

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._validated_epoch = self.current_epoch

    def on_train_epoch_end(self) -> None:
        self._step_plateau_scheduler()
        trainer = self.trainer
        is_last_epoch = self.current_epoch + 1 == trainer.max_epochs or self.global_step == trainer.max_steps
        if is_last_epoch or trainer.should_stop:
            self.finalize_model_once()

    def on_train_end(self) -> None:
        self.finalize_model_once()  # Early stopping decides after on_train_epoch_end.
