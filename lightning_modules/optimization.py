"""The optimizer and learning-rate schedule of the modules that train by gradient descent."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from lightning_modules.hyperparameters import get_init_parameters
from partwise.errors import InputError, check_argument

DEFAULT_LR = 1e-3
DEFAULT_WEIGHT_DECAY = 0.01
WARMUP_FRACTION = 0.05
MAX_WARMUP_STEPS = 100
# These are stepped after every batch, and set the learning rates from their own arguments.
CYCLIC_SCHEDULERS = (OneCycleLR, CyclicLR)
PER_GROUP_SCHEDULER_ARGUMENTS = ("base_lr", "max_lr", "min_lr")

SchedulerInterval = Literal["step", "epoch"]


def infer_metric_mode(metric_name: str) -> Literal["min", "max"]:
    """Return whether a logged metric is best at its minimum, as losses and errors are, or at its maximum."""
    is_loss = metric_name.startswith("train/") or metric_name.endswith(("loss", "error"))
    return "min" if is_loss else "max"


class ParameterGroup(NamedTuple):
    """The trainable parameters of `module`, with their learning rate and AdamW weight decay."""

    module: nn.Module
    lr: float
    weight_decay: float = DEFAULT_WEIGHT_DECAY


class OptimizerConfig(NamedTuple):
    """A user's optimizer. `init_args` holds only the arguments that the user gave."""

    optimizer_class: type[Optimizer]
    init_args: dict[str, Any]

    @property
    def uses_group_weight_decay(self) -> bool:
        """The groups' values are decoupled decays. As L2 penalties they would dominate the gradients."""
        return issubclass(self.optimizer_class, torch.optim.AdamW) and "weight_decay" not in self.init_args

    def create_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Create the optimizer. Its `lr` is that of the first group, and the others keep their ratios to it."""
        first_lr = groups[0]["lr"]
        adjusted_groups = []
        for group in groups:
            adjusted_group = dict(group)
            if "lr" in self.init_args:
                adjusted_group["lr"] = self.init_args["lr"] * (group["lr"] / first_lr)
            if not self.uses_group_weight_decay:
                del adjusted_group["weight_decay"]
            adjusted_groups.append(adjusted_group)
        try:
            return self.optimizer_class(adjusted_groups, **self.init_args)
        except (TypeError, ValueError) as error:
            raise InputError(f"optimizer: {error}") from error

    def validate(self) -> None:
        """Raise `InputError` if the class rejects `init_args`, without waiting for the model."""
        placeholder = nn.Parameter(torch.zeros(1, 1))
        self.create_optimizer([{"params": [placeholder], "lr": DEFAULT_LR, "weight_decay": DEFAULT_WEIGHT_DECAY}])


class SchedulerConfig(NamedTuple):
    """A user's learning-rate scheduler.

    Attributes:
        scheduler_class: A subclass of `LRScheduler`.
        init_args: Its constructor's arguments.
        interval: Whether it is stepped after every `step` or every `epoch`.
        monitor: The metric that a `ReduceLROnPlateau` follows; None for other schedulers.
    """

    scheduler_class: type[LRScheduler]
    init_args: dict[str, Any]
    interval: SchedulerInterval
    monitor: str | None

    @classmethod
    def from_arguments(
        cls, scheduler_class: type[LRScheduler], init_args: dict[str, Any], interval: SchedulerInterval | None
    ) -> Self:
        if interval is None:
            interval = "step" if issubclass(scheduler_class, CYCLIC_SCHEDULERS) else "epoch"
        check_argument(interval in ("step", "epoch"), "lr_scheduler_interval", interval, "'step' or 'epoch'")
        if not issubclass(scheduler_class, ReduceLROnPlateau):
            return cls(scheduler_class, init_args, interval, None)

        check_argument(interval == "epoch", "lr_scheduler_interval", interval, "'epoch' for ReduceLROnPlateau")
        default_monitor = "val/mAP" if init_args.get("mode") == "max" else "train/loss"
        monitor = init_args.get("monitor", default_monitor)
        init_args = {"mode": infer_metric_mode(monitor)} | init_args
        if "monitor" not in get_init_parameters(scheduler_class):  # Only Lightning's subclass takes it.
            init_args.pop("monitor", None)
        return cls(scheduler_class, init_args, interval, monitor)

    def create_scheduler(self, optimizer: Optimizer, total_steps: float) -> LRScheduler:
        init_args = dict(self.init_args)
        learning_rates = [group["lr"] for group in optimizer.param_groups]
        if issubclass(self.scheduler_class, (*CYCLIC_SCHEDULERS, ReduceLROnPlateau)):
            # torch would give one value to every group, which discards the ratios between the groups.
            for name in PER_GROUP_SCHEDULER_ARGUMENTS:
                if isinstance(init_args.get(name), int | float):
                    init_args[name] = [init_args[name] * (lr / learning_rates[0]) for lr in learning_rates]
        if issubclass(self.scheduler_class, OneCycleLR) and init_args.keys().isdisjoint({"total_steps", "epochs"}):
            init_args["total_steps"] = total_steps
        try:
            return self.scheduler_class(optimizer, **init_args)
        except (TypeError, ValueError) as error:
            raise InputError(f"lr_scheduler: {error}") from error


def check_learning_rate_source(optimizer: OptimizerConfig | None, scheduler: SchedulerConfig | None) -> None:
    """Reject an optimizer `lr` that the scheduler would overwrite."""
    if optimizer is None or scheduler is None:
        return
    if "lr" in optimizer.init_args and issubclass(scheduler.scheduler_class, CYCLIC_SCHEDULERS):
        raise InputError(
            f"optimizer.lr has no effect with {scheduler.scheduler_class.__name__}, which sets the learning rate "
            "from lr_scheduler.max_lr; remove optimizer.lr"
        )


def compute_warmup_cosine_factor(step: int, total_steps: float) -> float:
    """Return the factor of the learning rate at `step`: a linear warmup, then a cosine decay to zero."""
    warmup_steps = max(1, min(WARMUP_FRACTION * total_steps, MAX_WARMUP_STEPS))
    warmup_factor = (step + 1) / warmup_steps
    cosine_factor = (1 + math.cos(math.pi * min(step / total_steps, 1))) / 2
    return min(warmup_factor, cosine_factor)


def build_optimizer_groups(module: nn.Module, parameter_groups: Iterable[ParameterGroup]) -> list[dict[str, Any]]:
    """Return torch's parameter groups, with a final one for the trainable parameters of `module` that none lists.

    A checkpoint's optimizer state is matched by position, so the listed groups and their parameters keep their order.
    """
    groups: list[dict[str, Any]] = []
    assigned_parameters: set[nn.Parameter] = set()

    def add_group(group: ParameterGroup) -> None:
        parameters = [
            parameter
            for parameter in group.module.parameters()
            if parameter.requires_grad and parameter not in assigned_parameters
        ]
        if parameters:
            assigned_parameters.update(parameters)
            groups.append({"params": parameters, "lr": group.lr, "weight_decay": group.weight_decay})

    for parameter_group in parameter_groups:
        add_group(parameter_group)
    add_group(ParameterGroup(module, groups[0]["lr"] if groups else DEFAULT_LR))
    if not groups:
        raise InputError(f"{type(module).__name__} has no trainable parameter; unfreeze at least one")
    return groups


def create_optimizer(
    module: LightningModule,
    parameter_groups: Iterable[ParameterGroup],
    optimizer_config: OptimizerConfig | None = None,
    scheduler_config: SchedulerConfig | None = None,
) -> OptimizerLRScheduler:
    """Return the value of `configure_optimizers`: by default, AdamW with a warmup and a cosine decay."""
    groups = build_optimizer_groups(module, parameter_groups)
    optimizer: Optimizer
    if optimizer_config is None:
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        optimizer = torch.optim.AdamW(groups, fused=not module.trainer.gradient_clip_val)
    else:
        optimizer = optimizer_config.create_optimizer(groups)

    estimated_steps = module.trainer.estimated_stepping_batches
    total_steps = estimated_steps if estimated_steps > 0 else math.inf
    if scheduler_config is None:
        schedule = LambdaLR(optimizer, lambda step: compute_warmup_cosine_factor(step, total_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    lr_scheduler: Any = {
        "scheduler": scheduler_config.create_scheduler(optimizer, total_steps),
        "interval": scheduler_config.interval,
    }
    if scheduler_config.monitor is not None:
        # GradientModule steps it, and only in the epochs that log the metric.
        lr_scheduler |= {"monitor": scheduler_config.monitor, "frequency": math.inf}
    return {"optimizer": optimizer, "lr_scheduler": lr_scheduler}
