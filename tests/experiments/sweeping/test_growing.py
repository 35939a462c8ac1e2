"""Sweeps that get more seeds, values and factors, that move, and whose data changes."""

import shutil

import pytest

from datamodules import PartData
from experiments.sweeping.running import plan_sweep
from tests.helpers import load_json, save_image
from tests.processes import get_file_signatures
from tests.stored.write import SWEEP_ARGUMENTS

SWEEP = {
    "recipe": "deepvoting",
    "settings": {"data.levels": [0]},
    "grid": {"size": {"small": {"model.kernel_size": 5}, "large": {}}},
    "shared": {"model.scale_run": "scalenet"},
}
SHARED_NAME = "shared-scalenet-d212,seed=0"


def read_factors(sweep_directory):
    entries = load_json(sweep_directory / "sweep.json")["trials"]
    return {entry["name"]: entry["factors"] for entry in entries if not entry["shared"]}


def change_image(data_root, split):
    save_image(min((data_root / split).glob("*.png")), seed=99, size=(320, 240))


def assert_succeeded(outcome):
    exit_code, _, stderr = outcome
    assert exit_code == 0, stderr


def test_other_seed_reuses_shared_trial_and_keeps_factors_of_earlier_trials(run_sweep, cluster, tmp_path):
    run_sweep(SWEEP)

    exit_code, stdout, _ = run_sweep(SWEEP, "--sweep.seeds=[2]", "--sweep.table.columns=level")

    assert exit_code == 0
    assert cluster.commands == {"size=small,seed=2": "train", "size=large,seed=2": "train"}
    expected = {f"size={size},seed={seed}": {"size": size} for seed in (0, 2) for size in ("small", "large")}
    assert read_factors(tmp_path / "out") == expected
    assert stdout.count("51.0") == 2  # The mean of both seeds


@pytest.mark.parametrize(
    ("factor", "values", "default"),
    [
        ("model.dropout", "[0.25, 0.5]", 0.5),
        ("trainer.max_epochs", "[20, 3]", 20),
        ("loss", "{sharp: {model.sigma: 0.5}, plain: {}}", "plain"),
    ],
)
def test_new_factor_trains_only_its_other_values(run_sweep, cluster, tmp_path, factor, values, default):
    run_sweep(SWEEP, "--sweep.seeds=[0, 1]")

    assert_succeeded(run_sweep(SWEEP, f"--sweep.grid.{factor}={values}"))

    factors = read_factors(tmp_path / "out")
    assert len(cluster.commands) == 2
    assert default not in [factors[name][factor] for name in cluster.commands]
    assert [factors[f"size=small,seed={seed}"] for seed in (0, 1)] == [{"size": "small", factor: default}] * 2

    assert_succeeded(run_sweep(SWEEP, "--sweep.seeds=[0, 1]"))
    assert cluster.commands == {}
    assert read_factors(tmp_path / "out") == factors


def test_common_setting_that_becomes_factor_keeps_shared_trial(run_sweep, cluster):
    run_sweep(SWEEP, "--trainer.max_epochs=2", "--data.val_fraction=0.2")

    assert_succeeded(run_sweep(SWEEP, "--sweep.grid.trainer.max_epochs=[2, 4]", "--sweep.grid.data.val_fraction=[0.2]"))

    assert ["max_epochs=4" in name for name in cluster.commands] == [True, True]


def test_interrupted_trial_resumes_in_its_directory_after_new_factor(run_sweep, cluster):
    cluster.interrupted_name = "size=large,seed=0"
    assert run_sweep(SWEEP)[0] == 130

    assert_succeeded(run_sweep(SWEEP, "--sweep.grid.model.nms_iou=[0.2, 0.3]"))

    assert cluster.commands == {
        "size=small,nms_iou=0.2,seed=0": "test",
        "size=large,seed=0": "train",
        "size=large,nms_iou=0.2,seed=0": "test",
    }


def test_other_common_test_time_setting_tests_stored_models_once(run_sweep, cluster, tmp_path):
    run_sweep(SWEEP)
    paths = list(tmp_path.glob("out/runs/*/*.*"))
    signatures = get_file_signatures(paths)

    assert_succeeded(run_sweep(SWEEP, "--data.levels=[0, 1]"))
    assert list(cluster.commands.values()) == ["test", "test"]
    assert get_file_signatures(paths) == signatures

    assert_succeeded(run_sweep(SWEEP, "--data.levels=[0, 1]"))
    assert cluster.commands == {}


def test_other_common_training_setting_is_rejected(run_sweep):
    run_sweep(SWEEP)

    exit_code, _, stderr = run_sweep(SWEEP, "--model.dropout=0.1")

    assert exit_code == 1
    assert "model.dropout is 0.5 there and 0.1 here" in stderr


PLATEAU_SCHEDULER = {"lr_scheduler": "ReduceLROnPlateau", "lr_scheduler.monitor": "val/mAP"}
EARLY_STOPPING = {"trainer.callbacks": [{"class_path": "EarlyStopping", "init_args": {"monitor": "val/mAP"}}]}


@pytest.mark.parametrize(
    ("grid", "settings", "expected_training_count"),
    [
        ({"data.occluders": ["a", "b"]}, {}, 1),
        ({"data.occluder_exclude": [["car"], []]}, {}, 1),
        ({"trainer.limit_test_batches": [1, 2]}, {}, 1),
        ({"model.scale_run": ["a", "b"]}, {}, 1),
        ({"model.scale_run": ["a", None]}, {}, 2),
        ({"data.occluders": ["a", "b"]}, {"data.val_levels": [1]}, 1),
        ({"data.occluders": ["a", "b"]}, {"best_metric": "val/mAP"}, 1),
        ({"data.occluders": ["a", "b"]}, {"best_metric": "val/mAP", "data.val_levels": [0, 1]}, 2),
        ({"model.nms_iou": [0.2, 0.3]}, {"best_metric": "train/loss"}, 1),
        ({"model.nms_iou": [0.2, 0.3]}, {"best_metric": "val/mAP"}, 2),
        ({"model.nms_iou": [0.2, 0.3]}, PLATEAU_SCHEDULER, 2),
        ({"model.nms_iou": [0.2, 0.3]}, EARLY_STOPPING, 2),
        ({"model.true_scale": [False, True]}, {"best_metric": "val/mAP"}, 1),
        ({"data.test_fraction": [0.2, 0.3]}, {}, 2),
    ],
)
def test_test_time_factor_shares_model_unless_validation_steers_training(
    create_scheduler, grid, settings, expected_training_count
):
    trials = create_scheduler({"recipe": "deepvoting", "grid": grid, "settings": settings}).trials

    assert sum(trial.source_trial is None for trial in trials) == expected_training_count


def test_occluder_factor_shares_one_shared_trial(create_scheduler):
    trials = create_scheduler(SWEEP | {"grid": {"data.occluders": ["a", "b"]}}).trials

    assert [trial.name for trial in trials if trial.is_shared] == [SHARED_NAME]


@pytest.mark.parametrize("arguments", [[], ["--dry-run"], ["--sweep.seeds=[0, 1]"], ["--sweep.seeds=[2]"]])
@pytest.mark.parametrize("split", ["train", "test"])
def test_sweep_stops_after_data_has_changed(run_sweep, cluster, tmp_path, split, arguments):
    sweep = SWEEP | {"shared": None}
    run_sweep(sweep)
    change_image(tmp_path / "data", split)

    exit_code, stdout, stderr = run_sweep(sweep, *arguments)

    assert (exit_code, stdout, cluster.commands) == (1, "", {})
    assert "the data has changed" in stderr
    assert "choose another --out" in stderr


def test_sweep_stops_after_weights_of_other_seeds_have_changed(run_sweep, tmp_path):
    weights_path = tmp_path / "weights.pt"
    weights_path.write_text("first")
    sweep = {"recipe": "deepvoting", "settings": {"data.levels": [0], "model.backbone_weights": str(weights_path)}}
    run_sweep(sweep)
    weights_path.write_text("second")

    exit_code, _, stderr = run_sweep(sweep, "--sweep.seeds=[1]")

    assert exit_code == 1
    assert "the weights in model.backbone_weights" in stderr


def test_finished_sweep_reads_its_dataset_once(run_sweep, monkeypatch):
    arguments = ["--sweep.seeds=[0, 1]", "--sweep.grid.data.batch_size=[2, 4]"]
    run_sweep(SWEEP, *arguments)
    read_roots = []
    read = PartData.read
    monkeypatch.setattr(PartData, "read", lambda data: read_roots.append(data.root) or read(data))

    assert_succeeded(run_sweep(SWEEP, *arguments))

    assert len(read_roots) == 1


@pytest.mark.parametrize("moves_data", [False, True])
def test_copied_sweep_resumes_without_touching_original(run_sweep, cluster, tmp_path, moves_data):
    cluster.interrupted_name = "size=large,seed=0"
    run_sweep(SWEEP)
    copy_directory = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    data_root = shutil.move(tmp_path / "data", tmp_path / "moved") if moves_data else tmp_path / "data"
    arguments = [f"--out={copy_directory}", f"--data.root={data_root}", "--sweep.seeds=[0, 1]"]
    original_signatures = get_file_signatures(tmp_path.glob("out/**"))
    copy_signatures = get_file_signatures(tmp_path.glob("copy/**"))

    assert_succeeded(run_sweep(SWEEP, *arguments, "--dry-run"))
    assert get_file_signatures(tmp_path.glob("copy/**")) == copy_signatures
    assert_succeeded(run_sweep(SWEEP, *arguments))

    assert list(cluster.commands) == ["size=large,seed=0", "size=small,seed=1", "size=large,seed=1"]
    assert get_file_signatures(tmp_path.glob("out/**")) == original_signatures
    for config_path in copy_directory.glob("runs/size=*/config.yaml"):
        assert f"scale_run: {copy_directory / 'runs' / SHARED_NAME}" in config_path.read_text()
        assert f"root: {data_root}" in config_path.read_text()


def test_other_data_at_another_root_is_not_taken_for_moved_data(run_sweep, tmp_path):
    run_sweep(SWEEP)
    other_root = shutil.copytree(tmp_path / "data", tmp_path / "other")
    change_image(other_root, "train")

    exit_code, _, stderr = run_sweep(SWEEP, f"--data.root={other_root}")

    assert exit_code == 1
    assert "holds a run with another config (data.root is" in stderr


def test_sweep_of_released_format_grows_in_a_copy(stored_archive, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored_archive / "sweep", tmp_path / "sweep").parent)
    data_root = shutil.copytree(stored_archive / SWEEP_ARGUMENTS[3].partition("=")[2], tmp_path / "data")
    overrides = [f"--data.root={data_root}", f"--model.backbone_weights={stored_archive / 'backbone.safetensors'}"]

    scheduler = plan_sweep(
        stored_archive / "sweep.yaml", tmp_path / "sweep", [*overrides, "--sweep.grid.data.seed=[1, 0]"]
    )
    scheduler.planner.update_stored_runs()

    expected = {"image_size=96,data.seed=1,seed=0": "waiting", "image_size=96,seed=0": "finished"}
    assert scheduler.get_statuses() == expected
