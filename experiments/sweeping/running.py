"""Plans a sweep, runs its unfinished trials and reports the results."""

import logging
from collections.abc import Sequence
from pathlib import Path

from experiments.dashboard import write_dashboard
from experiments.sweep_directory import SweepDirectory, TrialStatus
from experiments.sweeping.cluster import Cluster, connect_to_cluster, get_local_resources, start_local_cluster
from experiments.sweeping.planning import Planner
from experiments.sweeping.reporting import ProgressReporter, print_results, report_failures
from experiments.sweeping.resources import compute_trial_resources, count_trial_slots
from experiments.sweeping.schedulers import GridScheduler, OptunaScheduler, Scheduler
from experiments.sweeping.spec import load_sweep
from experiments.sweeping.trials import Trial
from experiments.training.run_directory import RunDirectory

POLL_INTERVAL_SECONDS = 0.5

logger = logging.getLogger("partwise")


def plan_sweep(sweep_path: Path, output_directory: Path, overrides: Sequence[str]) -> Scheduler:
    """Validate the sweep and the config of every trial, without writing anything."""
    sweep = load_sweep(sweep_path, overrides)
    planner = Planner(sweep, SweepDirectory(output_directory), recipe_directory=sweep_path.parent)
    if sweep.search is not None:
        return OptunaScheduler(planner, sweep.search)
    return GridScheduler(planner)


def _run_trials(scheduler: Scheduler, cluster: Cluster, max_queued_trials: int) -> None:
    """Keep `cluster` busy until `scheduler` has no trial left.

    A trial is requested only when a slot is free, or fewer than `max_queued_trials` wait for one, so that a search
    proposes it from as many results as possible.
    """
    directory = scheduler.directory
    planner = scheduler.planner
    resources = compute_trial_resources(planner.sweep, planner.max_device_count, cluster.list_nodes())
    logger.info("Each trial reserves %d cores and %g GPUs. The logs are in %s", *resources, directory.trials_directory)

    submitted_trials: dict[str, Trial] = {}
    pruned_names: set[str] = set()
    with ProgressReporter(scheduler) as progress:
        while submitted_trials or scheduler.has_waiting_trials:
            slot_count = count_trial_slots(resources, cluster.list_nodes())
            while len(submitted_trials) < slot_count + max_queued_trials:
                trial = scheduler.start_next_trial()
                if trial is None:
                    break
                cluster.submit_trial(trial.name, trial.prepare_arguments(directory), resources)
                submitted_trials[trial.name] = trial

            for name, error in cluster.wait_for_trials(POLL_INTERVAL_SECONDS).items():
                is_pruned = name in pruned_names
                if error is None:
                    directory.wait_for_result(name)
                elif not is_pruned:
                    directory.append_to_log(name, error)
                scheduler.end_trial(submitted_trials.pop(name), is_pruned)

            for name, trial in submitted_trials.items():
                if name not in pruned_names and scheduler.should_prune(trial):
                    pruned_names.add(name)
                    cluster.cancel_trial(name)
            scheduler.update_heartbeat(slot_count)
            progress.update()


def _run_on_ray(scheduler: Scheduler, address: str | None) -> None:
    if address is not None:
        with connect_to_cluster(scheduler.directory, address) as cluster:
            _run_trials(scheduler, cluster, max_queued_trials=1)  # A queued task makes an autoscaler add a node.
        return

    with start_local_cluster(scheduler.directory) as cluster:
        _run_trials(scheduler, cluster, max_queued_trials=0)


def run_sweep(scheduler: Scheduler, address: str | None = None) -> None:
    """Run the unfinished trials, write the dashboard and print the results table.

    Args:
        scheduler: The result of `plan_sweep`.
        address: The address of a Ray cluster, or None to start one on this machine.

    Raises:
        InputError: If the data of a stored trial has changed, or if a trial failed. After a failure, the other trials
            still run and are reported.
    """
    directory = scheduler.directory
    planner = scheduler.planner
    if address is None and scheduler.has_waiting_trials:
        # Reject an impossible request before spending seconds on starting Ray.
        compute_trial_resources(planner.sweep, planner.max_device_count, [get_local_resources()])
    with RunDirectory(directory.root).acquire_lock():
        planner.update_stored_runs()
        planner.write_manifest()
        scheduler.update_heartbeat()
        with scheduler.heartbeat.write_periodically():
            if scheduler.has_waiting_trials:
                _run_on_ray(scheduler, address)
        write_dashboard([directory.root], directory.dashboard_path)
    print_results(scheduler)

    failed_names = [trial.name for trial in scheduler.trials if scheduler.get_status(trial) == TrialStatus.FAILED]
    report_failures(directory, failed_names)
