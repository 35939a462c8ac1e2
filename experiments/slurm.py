"""What Slurm's environment variables say about this process, and requeueing its job. It does not import torch."""

import os
import re
import subprocess
from typing import NamedTuple

from partwise.errors import InputError

FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0  # The batch script and the shell of `salloc` have IDs above this.
INTERACTIVE_JOB_NAMES = ("bash", "interactive")
SCONTROL_TIMEOUT_SECONDS = 30


class JobStep(NamedTuple):
    """The tasks of one `srun`.

    Attributes:
        tasks_per_node: The number of tasks on each of its nodes.
        key: Differs between steps, jobs, and the starts of a requeued job.
    """

    tasks_per_node: list[int]
    key: str

    @property
    def num_tasks(self) -> int:
        return sum(self.tasks_per_node)

    @property
    def num_nodes(self) -> int:
        return len(self.tasks_per_node)


def get_variable(*names: str) -> str | None:
    """Return the first of the variables `SLURM_<name>` that is set."""
    return next(filter(None, (os.environ.get(f"SLURM_{name}") for name in names)), None)


def is_in_job() -> bool:
    return get_variable("JOB_ID", "JOBID", "NTASKS") is not None


def _is_started_by_srun() -> bool:
    """A batch script and an interactive shell also have `SLURM_NTASKS`, although they are one process."""
    if get_variable("PROCID") is None:
        return False
    if get_variable("PTY_PORT") is not None:  # In the shell of `srun --pty`, unless another `srun` runs this command
        return get_variable("TASK_PID") == str(os.getpid())
    step_id = get_variable("STEP_ID", "STEPID")
    if step_id is not None:
        return 0 <= int(step_id) < FIRST_SPECIAL_STEP_ID
    return os.environ.get("ENVIRONMENT") != "BATCH" and get_variable("JOB_NAME") not in INTERACTIVE_JOB_NAMES


def _read_tasks_per_node() -> list[int]:
    num_tasks = int(get_variable("STEP_NUM_TASKS", "NTASKS") or 1)
    task_counts = []
    # Slurm writes three nodes with two tasks and one node with one as `2(x3),1`.
    compressed_counts = get_variable("STEP_TASKS_PER_NODE", "TASKS_PER_NODE") or ""
    for task_count, repetitions in re.findall(r"(\d+)(?:\(x(\d+)\))?", compressed_counts):
        task_counts += [int(task_count)] * int(repetitions or 1)
    if sum(task_counts) == num_tasks:
        return task_counts
    num_nodes = min(int(get_variable("STEP_NUM_NODES", "NNODES", "JOB_NUM_NODES") or 1), num_tasks)
    return [len(range(node_index, num_tasks, num_nodes)) for node_index in range(num_nodes)]


def find_parallel_step() -> JobStep | None:
    """Return the step of which this process is one of several tasks, or None if Slurm started no other process."""
    if not _is_started_by_srun():
        return None
    identifiers = [get_variable(name) or "0" for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    step = JobStep(_read_tasks_per_node(), "-".join(identifiers))
    return step if step.num_tasks > 1 else None


def is_first_task() -> bool:
    return find_parallel_step() is None or get_variable("PROCID") == "0"


def check_process_layout(num_devices: int, num_nodes: int) -> None:
    """Raise `InputError` unless Slurm started one task in total on one node, or one for each device of each node."""
    step = find_parallel_step()
    settings = f"trainer.devices={num_devices} and trainer.num_nodes={num_nodes}"
    srun_command = f"`srun --nodes={num_nodes} --ntasks-per-node={num_devices}`"
    if step is None:
        if num_nodes > 1:
            raise InputError(
                f"{settings} need {num_devices * num_nodes} Slurm tasks, but this command runs as one; "
                f"start it with {srun_command}, or pass --trainer.num_nodes 1"
            )
        return
    if step.tasks_per_node == [num_devices] * num_nodes:
        return
    if len(set(step.tasks_per_node)) > 1:
        raise InputError(
            f"Slurm started {', '.join(map(str, step.tasks_per_node))} tasks on its nodes, but each node needs the "
            "same number; use --ntasks-per-node instead of --ntasks, and pass that number as --trainer.devices"
        )
    raise InputError(
        f"Slurm started {step.num_tasks} tasks on {step.num_nodes} node(s), but {settings} need "
        f"{num_devices} on each of {num_nodes}; pass --trainer.devices {step.tasks_per_node[0]} "
        f"--trainer.num_nodes {step.num_nodes}, or start the command with {srun_command}"
    )


def requeue_job() -> str:
    """Ask Slurm to run this job again, and return a sentence that states the outcome."""
    job_id = get_variable("JOB_ID", "JOBID")
    if get_variable("ARRAY_JOB_ID") is not None:  # One element's own ID is also that of the whole array.
        job_id = f"{get_variable('ARRAY_JOB_ID')}_{get_variable('ARRAY_TASK_ID')}"
    command = ["scontrol", "requeue", str(job_id)]
    try:
        completed = subprocess.run(command, capture_output=True, text=True, timeout=SCONTROL_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    else:
        if completed.returncode == 0:
            return f"Requeued job {job_id}."
        reason = " ".join(completed.stderr.split())
    return f"`{' '.join(command)}` failed ({reason}). Submit the job again to resume."
