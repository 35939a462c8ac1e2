from pathlib import Path

import pytest

from experiments import catalog
from experiments.sweeping.running import plan_sweep
from experiments.sweeping.trials import format_trial_name
from partwise import InputError
from partwise.io.files import write_json

KERNEL_SWEEP = {"recipe": "deepvoting", "grid": {"model.kernel_size": [11, 15]}}
SHARED_SCALENET = {"shared": {"model.scale_run": "scalenet"}}


@pytest.mark.parametrize("name", catalog.list_builtin_configs(catalog.SWEEP_DIRECTORY))
def test_dry_run_lists_trials_of_builtin_sweep_and_writes_nothing(cli, tmp_path, name):
    output_directory = tmp_path / "out"

    exit_code, stdout, _ = cli(
        "sweep", name, "--data.root=x", "--out", output_directory, "--sweep.seeds=[4]", "--dry-run"
    )

    assert exit_code == 0
    assert stdout.count("seed=4") >= 3
    assert not output_directory.exists()


def test_planner_creates_every_combination_and_applies_settings_to_models_that_accept_them(create_scheduler):
    variants = {
        "Joint": {"recipe": "categorize"},
        "separate": {"recipe": "bag-of-parts", "model": {"kernel": "linear"}},
    }
    sweep = {"grid": {"method": variants}, "seeds": [0, 1], "settings": {"model.ridge": 1, "model.rounds": 5}}

    trials = create_scheduler(sweep, "--model.rounds", "7", "--sweep.grid.model.budget=[10, 20]").trials

    keys = ("seed_everything", "model.budget", "model.rounds", "model.kernel", "model.ridge", "wandb.factors.method")
    actual = [tuple(trial.config.flat_settings.get(key) for key in keys) for trial in trials]
    expected = [
        (seed, budget, *variant_values)
        for seed in (0, 1)
        for variant_values in ((7, None, 1, "Joint"), (None, "linear", 1, "separate"))
        for budget in (10, 20)
    ]
    assert actual == expected
    assert {trial.config.wandb.group for trial in trials} == {"sweep"}
    assert str(trials[0].config.data.root).endswith("cars: 1")


def test_planner_adds_one_shared_trial_per_dataset_and_retests_for_test_time_settings(create_scheduler):
    grid = {"data.object_class": ["bus", "car"], "model.true_scale": [False, True]}

    trials = create_scheduler(KERNEL_SWEEP | SHARED_SCALENET | {"grid": grid, "seeds": [0, 1]}).trials

    assert [trial.config.flat_settings["data.object_class"] for trial in trials if trial.is_shared] == ["bus", "car"]
    retest_trials = [trial for trial in trials if trial.source_trial is not None]
    assert len(retest_trials) == 4
    for trial in retest_trials:
        assert trial.factors["model.true_scale"]
        assert trial.source_trial.config.seed == trial.config.seed
        [shared_trial] = trial.source_trial.dependencies
        assert shared_trial.config.flat_settings["data.object_class"] == trial.factors["data.object_class"]
        assert trial.config.flat_settings["model.scale_run"].endswith(shared_trial.name)


def test_shared_trial_takes_backbone_and_trainer_settings_but_not_optimizer(create_scheduler):
    arguments = ["--model.layer=pool3", "--trainer.max_epochs=3", "--optimizer=torch.optim.SGD"]

    shared_trial, trial, _ = create_scheduler(KERNEL_SWEEP | SHARED_SCALENET, *arguments).trials

    assert shared_trial.config.flat_settings["model.layer"] == "pool3"
    assert shared_trial.config.flat_settings["trainer.max_epochs"] == 3
    assert "optimizer.class_path" not in shared_trial.config.flat_settings
    assert trial.config.flat_settings["optimizer.class_path"] == "torch.optim.SGD"


def test_trial_names_are_unique_and_valid_file_names():
    values = ("a", "A", "../a", "/a", "é", "è", "x" * 300, "x" * 301)

    names = [format_trial_name({"method": value}, 0) for value in values]

    assert names[0] == "method=a,seed=0"
    assert len({name.lower() for name in names}) == len(names)
    assert all(len(name) < 130 and "/" not in name for name in names)


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        ({}, ["shared-scalenet-d212,seed=0", "seed=0"]),
        ({"method": {"DeepVoting+": {}}}, ["shared-scalenet-d212,seed=0", "method=deepvoting+-fc7c,seed=0"]),
        ({"data.object_class": ["bus"]}, ["shared-scalenet-bf0f,seed=0", "data.object_class=bus,seed=0"]),
    ],
)
def test_trial_names_match_format_1(create_scheduler, grid, expected):
    trials = create_scheduler(KERNEL_SWEEP | SHARED_SCALENET | {"grid": grid}).trials

    assert [trial.name for trial in trials] == expected


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"seed": [1]}, [], "unknown key 'seed'.*Did you mean 'seeds'"),
        ({"grid": {"model.kernal_size": [3]}}, [], "Did you mean 'model.kernel_size'"),
        ({}, ["--model.dropuot=0.1"], "Did you mean 'model.dropout'"),
        ({"settings": {"trainer.max_epoch": 1}}, [], "Did you mean 'trainer.max_epochs'"),
        ({"grid": {"model.kernel_size": [11, 12]}}, [], "got 12"),
        ({"grid": {"model.kernel_size": 11}}, [], "a list of values"),
        ({"grid": {"model.kernel_size": [11, 11]}}, [], "free of duplicates"),
        ({"table": {"rows": "model.kernel"}}, [], "not swept"),
        ({"table": {"rows": "model.kernel_size", "baseline": 13}}, [], "table.baseline must be .* got 13"),
        ({}, ["--model.kernel_size=3"], "set by the sweep"),
        ({"recipe": "deepvotin"}, [], "Did you mean 'deepvoting'"),
        ({}, ["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.mode=max"], "lr_scheduler.monitor is required"),
        ({"gpus": 1.5}, [], "fraction of one GPU"),
        ({"seeds": list(range(5001))}, [], "more than the limit"),
        ({"grid": None, "search": {"space": {"model.dropout": [0.1]}, "metric": "test/mAP"}}, [], "validation metric"),
        ({"grid": None, "search": {"space": {"model.dropout": {"low": 0.1, "high": 1.5}}}}, [], "got 1.5"),
    ],
)
def test_plan_sweep_rejects_invalid_sweep(create_scheduler, changes, arguments, message):
    with pytest.raises(InputError, match=message):
        create_scheduler(KERNEL_SWEEP | changes, *arguments)


def test_plan_sweep_rejects_model_class_that_cannot_be_imported(create_scheduler, tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: {class_path: missing_module.MyModel}")

    with pytest.raises(InputError, match=r"cannot import the model class 'missing_module\.MyModel'.*PYTHONPATH"):
        create_scheduler({"recipe": "recipe.yaml"})


def test_plan_sweep_rejects_unrelated_manifest(create_scheduler, tmp_path):
    write_json(tmp_path / "out" / "sweep.json", {"unrelated": 1})

    with pytest.raises(InputError, match="not written by"):
        create_scheduler(KERNEL_SWEEP)


def test_plan_sweep_reads_dates_as_strings(tmp_path):
    (tmp_path / "sweep.yaml").write_text("recipe: detect\ngrid: {data.root: [2026-01-01, 2026-02-01]}")

    scheduler = plan_sweep(tmp_path / "sweep.yaml", tmp_path / "out", [])
    scheduler.planner.write_manifest()

    assert [Path(trial.config.data.root).name for trial in scheduler.trials] == ["2026-01-01", "2026-02-01"]
