"""The DDP strategy of a run, and the cluster environment of Slurm's tasks."""

import atexit
import os
import shutil
import socket
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from experiments import slurm
from experiments.signals import is_interrupted

RENDEZVOUS_DIRECTORY_VARIABLE = "PARTWISE_RENDEZVOUS"
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
BARRIER_TIMEOUT = timedelta(days=7)
FIRST_PORT = 15_000
NUM_PORTS = 10_000
PORTS_PER_STEP = 101  # Keeps the steps of one job apart from the first steps of the next jobs.


class SlurmStepEnvironment(SLURMEnvironment):
    """The tasks of one `srun`, which may use only part of its job. `experiments.signals` requeues the job."""

    def __init__(self, step: slurm.JobStep) -> None:
        super().__init__(auto_requeue=False)
        self.step = step

    @property
    def main_address(self) -> str:
        node_list = slurm.get_variable("STEP_NODELIST", "NODELIST", "JOB_NODELIST") or "127.0.0.1"
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(node_list)

    @property
    def main_port(self) -> int:
        job_id, step_id = (int(slurm.get_variable(name) or 0) for name in ("JOB_ID", "STEP_ID"))
        return int(os.environ.get("MASTER_PORT") or FIRST_PORT + (job_id + PORTS_PER_STEP * step_id) % NUM_PORTS)

    def world_size(self) -> int:
        return self.step.num_tasks

    def node_rank(self) -> int:
        return int(slurm.get_variable("NODEID") or 0)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Do nothing: `create_trainer` has checked the step. Lightning would compare with the whole job."""

    @staticmethod
    def _validate_srun_variables() -> None:
        """Do nothing: Lightning rejects `--ntasks`, which is valid if the nodes get equal numbers of tasks."""


def create_slurm_environment() -> ClusterEnvironment | None:
    """Return the environment of a Slurm job, or None if there is none or the user launches the ranks in another way."""
    if not slurm.is_in_job() or TorchElasticEnvironment.detect():
        return None
    step = slurm.find_parallel_step()
    return LightningEnvironment() if step is None else SlurmStepEnvironment(step)


def _destroy_process_group() -> None:
    # After a signal, the other ranks are about to be killed, and would report the closed connection first.
    if torch.distributed.is_initialized() and not is_interrupted():
        torch.distributed.destroy_process_group()


class LongBarrierDDP(DDPStrategy):
    """DDP whose collectives time out after `COLLECTIVE_TIMEOUT`, but whose barriers wait for `BARRIER_TIMEOUT`.

    One rank can be hours behind after a feature pass, a calibration or an evaluation, so a barrier precedes the
    collectives that follow those. It runs on the CPU, and fails at once if another rank has exited.
    """

    def __init__(self) -> None:
        super().__init__(timeout=COLLECTIVE_TIMEOUT)
        self._barrier_group: Any = None

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self._barrier_group is None:
            self._barrier_group = torch.distributed.new_group(backend="gloo", timeout=BARRIER_TIMEOUT)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._barrier_group is not None:
            torch.distributed.barrier(self._barrier_group)

    def broadcast[T](self, obj: T, src: int = 0) -> T:
        self.barrier()
        return super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        self.barrier()  # Early stopping decides after the last epoch's calibration.
        return super().reduce_boolean_decision(decision, all)


class PhaseBarrier(Callback):
    """Runs a barrier before the first batch of each epoch or evaluation, and before an evaluation's reduction."""

    def _wait_for_ranks(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.strategy.barrier()

    def _wait_before_first_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            trainer.strategy.barrier()

    on_train_epoch_start = _wait_for_ranks  # Lightning broadcasts its SIGTERM flag before it loads a batch.
    on_train_batch_start = _wait_before_first_batch
    on_validation_batch_start = _wait_before_first_batch
    on_test_batch_start = _wait_before_first_batch
    on_validation_epoch_end = _wait_for_ranks
    on_test_epoch_end = _wait_for_ranks


def _get_loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")


class LoopbackDDP(LongBarrierDDP):
    """DDP on one machine, whose ranks rendezvous through a file and communicate over loopback.

    torch's default TCP store listens on every interface and makes DNS queries about its clients.

    Args:
        rendezvous_directory: The same for all ranks, and used by no other command. Rank 0 deletes it at exit.
    """

    def __init__(self, rendezvous_directory: Path) -> None:
        super().__init__()
        self._rendezvous_directory = rendezvous_directory
        loopback_interface = _get_loopback_interface()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback_interface)
        os.environ.setdefault("MASTER_PORT", "0")  # Unused, but Lightning would otherwise bind a port to find one.

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        if not torch.distributed.is_initialized():
            self._rendezvous_directory.mkdir(parents=True, exist_ok=True)
            if self.is_global_zero:
                atexit.register(shutil.rmtree, self._rendezvous_directory, ignore_errors=True)
            torch.distributed.init_process_group(
                self._get_process_group_backend(),
                (self._rendezvous_directory / "store").as_uri(),
                timeout=self._timeout,
                world_size=self.world_size,
                rank=self.global_rank,
            )
            atexit.register(_destroy_process_group)
        super().setup_distributed()


def _get_inherited_directory() -> Path:
    """Return a temporary directory that rank 0 creates, and that the ranks it launches inherit."""
    if RENDEZVOUS_DIRECTORY_VARIABLE not in os.environ:
        rendezvous_directory = tempfile.mkdtemp(prefix="partwise-")
        os.environ[RENDEZVOUS_DIRECTORY_VARIABLE] = rendezvous_directory
        atexit.register(shutil.rmtree, rendezvous_directory, ignore_errors=True)
    return Path(os.environ[RENDEZVOUS_DIRECTORY_VARIABLE])


def create_ddp_strategy(trainer: Trainer, run_path: Path) -> LongBarrierDDP:
    """Return the strategy that replaces the stock `DDPStrategy` of `trainer`."""
    environment = trainer._accelerator_connector.cluster_environment
    if trainer.num_nodes == 1 and isinstance(environment, SlurmStepEnvironment):
        return LoopbackDDP(run_path.resolve() / f".rendezvous-{environment.step.key}")
    if trainer.num_nodes == 1 and isinstance(environment, LightningEnvironment):
        return LoopbackDDP(_get_inherited_directory())
    return LongBarrierDDP()
