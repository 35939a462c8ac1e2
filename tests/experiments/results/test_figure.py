import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from experiments.commands.figure import select_images
from experiments.results.images import OUTCOMES_FILE_NAME, read_test_images
from tests.experiments.results.fake_runs import load_table, write_sweep

SCORE_CHANGES = [0.1, -0.2, 0.3, -0.4]


@pytest.fixture
def compared_runs(categorizer_run, tmp_path):
    """Two copies of a run. In the second, the scores of the first four images differ by `SCORE_CHANGES`."""
    for budget, changes in [(1, []), (2, SCORE_CHANGES)]:
        directory = shutil.copytree(categorizer_run, tmp_path / str(budget))
        config = yaml.safe_load((directory / "config.yaml").read_text())
        config["model"]["init_args"]["budget"] = budget
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        arrays = dict(np.load(directory / OUTCOMES_FILE_NAME))
        arrays["sample_scores"][:] = 0.5
        arrays["sample_scores"][: len(changes)] += changes
        np.savez(directory / OUTCOMES_FILE_NAME, **arrays)
    return tmp_path


def test_select_images_returns_the_largest_gains_and_losses(compared_runs):
    file_names = [image.file_name for image in read_test_images(compared_runs / "1")]

    [row] = select_images(load_table(compared_runs), gain_count=3, loss_count=1)

    assert row.label == "budget: 2"
    assert [image.file_name for image in row.gains] == [file_names[2], file_names[0]]
    assert [image.file_name for image in row.losses] == [file_names[3]]


@pytest.mark.parametrize("file_name", ["figure.png", "figure.pdf"])
def test_figure_replaces_only_an_earlier_figure(cli, compared_runs, file_name):
    path = compared_runs / file_name

    assert [cli("figure", compared_runs, "--out", path)[0] for _ in range(2)] == [0, 0]
    Image.new("RGB", (8, 8)).save(path)
    assert cli("figure", compared_runs, "--out", path)[0] == 1


def test_figure_names_the_remedy_for_runs_without_outcomes(cli, tmp_path):
    write_sweep(tmp_path, [({"parts": name}, 0, {"test/mAP": 0.5}) for name in ("none", "own")])

    exit_code, _, stderr = cli("figure", tmp_path)

    assert exit_code == 1
    assert "run `partwise test`" in stderr
