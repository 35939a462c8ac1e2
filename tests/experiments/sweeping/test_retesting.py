"""`partwise test SWEEP_DIR`, and real trials in a sweep that moves."""

import json
import shutil
from contextlib import nullcontext

import pytest
import yaml

from experiments.cli import main
from experiments.results.runs import load_run_set
from experiments.sweeping import running
from tests.experiments.run_files import expect_crash, load_metrics, write_tiny_dataset
from tests.experiments.sweeping.clusters import InProcessCluster
from tests.helpers import ON_CPU, SMALL_RUN_ARGUMENTS, load_json, save_image
from tests.processes import get_file_signatures

SWEEP = {
    "recipe": "deepvoting",
    "settings": {"data.levels": [0], "trainer.max_epochs": 2},
    "grid": {"scale": {"predicted": {}, "annotated": {"model.true_scale": True}}},
    "shared": {"model.scale_run": "scalenet"},
    "table": {"rows": "scale", "columns": "level", "baseline": "predicted"},
    "gpus": 0,
}


def run_real_sweep(root, *arguments):
    """Run the sweep in `root` in this process, and return the subcommand of each trial that it has run."""
    cluster = InProcessCluster()
    paths = [str(root / "sweep.yaml"), f"--data.root={root / 'data'}", f"--out={root / 'out'}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "start_local_cluster", lambda directory: nullcontext(cluster))
        assert main(["sweep", *paths, *SMALL_RUN_ARGUMENTS, *arguments]) == 0
    return cluster.commands


@pytest.fixture(scope="module")
def original_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    write_tiny_dataset(root / "data")
    (root / "sweep.yaml").write_text(yaml.safe_dump(SWEEP, sort_keys=False))
    run_real_sweep(root)
    return root


@pytest.fixture
def root(original_root, tmp_path):
    """A copy of a directory with sweep.yaml, its dataset in `data`, and the finished sweep in `out`."""
    return shutil.copytree(original_root, tmp_path / "project")


def test_retest_keeps_factors_and_test_time_settings_apart_from_originals(cli, root):
    signatures = get_file_signatures(root.glob("out/runs/**"))

    exit_code, stdout, stderr = cli("test", root / "out", "--data.levels=[0, 1]", ON_CPU)

    assert exit_code == 0, stderr
    assert all(text in stdout for text in ("predicted", "annotated", "L1"))
    assert get_file_signatures(root.glob("out/runs/**")) == signatures
    [retest_directory] = root.glob("out/tests/*")
    assert (retest_directory / "dashboard.html").exists()
    assert "finished (2 finished)" in cli("status", retest_directory)[1]
    for run_directory in retest_directory.glob("runs/*"):
        expected = load_json(root / "out" / "runs" / run_directory.name / "result.json")
        assert load_json(run_directory / "result.json")["scale"] == expected["scale"]
        assert load_metrics(run_directory)["test/L0/mAP"] == expected["metrics"]["test/L0/mAP"]
    factors = [(run.factors["scale"], run.factors.get("retest")) for run in load_run_set([root / "out"]).runs]
    assert factors == [(scale, name) for name in (None, retest_directory.name) for scale in ("predicted", "annotated")]


def test_retest_is_repeated_only_for_missing_trials_and_never_on_changed_data(cli, root):
    arguments = ["test", root / "out", f"--data.root={root / 'data'}", f"--out={root / 'retest'}", "--json", ON_CPU]
    expected = json.loads(cli(*arguments)[1])
    first_path, second_path = sorted(root.glob("retest/runs/*/result.json"))
    signatures = get_file_signatures([first_path])
    second_path.unlink()

    actual = json.loads(cli(*arguments)[1])

    assert get_file_signatures([first_path]) == signatures
    assert [trial["factors"] for trial in actual["trials"]] == [{"scale": "predicted"}, {"scale": "annotated"}]
    assert actual["trials"][1]["result"]["metrics"] == expected["trials"][1]["result"]["metrics"]
    save_image(root / "data" / "test" / "0.png", size=(200, 160))
    assert "the data has changed" in cli(*arguments)[2]
    assert "choose another --out" in cli(*arguments, "--data.levels=[1]")[2]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--data.levls=[1]", "Did you mean 'data.levels'"),
        ("--model.dropout=0.1", "model.dropout is fixed by training"),
        ("--data.root=missing", "missing"),
        ("--trainer.devices=2", "must be 1"),
        ("--out={sweep}", "holds a sweep"),
    ],
)
def test_retest_rejects_mistake_in_one_line_and_adds_no_trial(cli, root, argument, message):
    exit_code, _, stderr = cli("test", root / "out", argument.format(sweep=root / "out"))

    assert exit_code == 1
    assert message in stderr.splitlines()[-1]
    assert list(root.glob("out/**/sweep.json")) == [root / "out" / "sweep.json"]


def test_retest_scores_sweep_of_released_format(cli, stored_archive, tmp_path):
    exit_code, stdout, stderr = cli("test", stored_archive / "sweep", "--out", tmp_path, "--json")

    assert exit_code == 0, stderr
    [trial] = json.loads(stdout)["trials"]
    assert trial["factors"] == {"model.image_size": 96}
    assert "test/accuracy" in trial["result"]["metrics"]


def test_moved_project_resumes_interrupted_trial_from_its_checkpoint(root, tmp_path, capsys):
    with expect_crash("on_train_epoch_start", lambda trainer: trainer.current_epoch == 1):
        run_real_sweep(root, "--sweep.seeds=[0, 1]")
    moved_root = root.rename(tmp_path / "moved")

    commands = run_real_sweep(moved_root, "--sweep.seeds=[0, 1]")

    assert commands == {"scale=predicted,seed=1": "train", "scale=annotated,seed=1": "test"}
    assert "Resuming" in capsys.readouterr().err
    assert [list(run.factors) for run in load_run_set([moved_root / "out"]).runs] == [["scale"]] * 4
