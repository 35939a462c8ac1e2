import pytest

from partwise.io.files import write_json, write_text


def simulate_trials(scheduler, trial_count):
    """Write the files of `trial_count` trials whose score peaks at a dropout of 0.3, and increases over three steps."""
    for _ in range(trial_count):
        trial = scheduler.start_next_trial()
        run_directory = scheduler.directory.get_run_path(trial.name)
        write_text(run_directory / "config.yaml", trial.config.text)
        metrics_csv = "step,val/mAP\n"
        for step in range(3):
            score = step - abs(trial.factors["model.dropout"] - 0.3)
            metrics_csv += f"{step},{score}\n"
            write_text(run_directory / "metrics.csv", metrics_csv)
            is_pruned = scheduler.should_prune(trial)
            if is_pruned:
                break
        if not is_pruned:
            write_json(run_directory / "result.json", {"metrics": {"val/mAP": score}, "num_parts": 1, "seconds": 1})
        scheduler.end_trial(trial, is_pruned)


def get_statuses(scheduler):
    return [scheduler.get_status(trial) for trial in scheduler.trials]


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_search_resumes_from_its_directory_and_prunes_only_with_optuna(create_scheduler, method):
    space = {"model.dropout": {"low": 0.0, "high": 0.9}, "data.levels": [[0], [0, 3]]}
    sweep = {"recipe": "deepvoting", "search": {"space": space, "method": method, "trials": 12}}
    interrupted = create_scheduler(sweep)
    simulate_trials(interrupted, 6)
    interrupted_trial = interrupted.start_next_trial()

    resumed = create_scheduler(sweep)
    assert get_statuses(resumed) == [*get_statuses(interrupted)[:6], "waiting"]
    simulate_trials(resumed, 6)

    assert not resumed.has_waiting_trials
    assert resumed.start_next_trial() is None
    assert resumed.trials[6].factors == interrupted_trial.factors
    assert len({trial.config.flat_settings["model.dropout"] for trial in resumed.trials}) == 12
    assert ("pruned" in get_statuses(resumed)[6:]) == (method == "optuna")


def test_grid_skips_dependents_of_failed_trial_and_retries_it_on_resume(create_scheduler):
    sweep = {"recipe": "deepvoting", "grid": {"model.nms_iou": [0.3, 0.4]}, "shared": {"model.scale_run": "scalenet"}}
    scheduler = create_scheduler(sweep)
    shared_trial = scheduler.start_next_trial()
    assert scheduler.start_next_trial() is None

    scheduler.end_trial(shared_trial, is_pruned=False)

    assert get_statuses(scheduler) == ["failed", "skipped", "skipped"]
    assert not scheduler.has_waiting_trials
    assert get_statuses(create_scheduler(sweep)) == ["waiting"] * 3
