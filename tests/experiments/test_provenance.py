"""The commits and the source hash that a run records."""

import importlib
import shutil
import subprocess
import sys

import pytest

from experiments.training import source_code
from experiments.training.source_code import hash_model_source
from tests.experiments.run_files import get_train_arguments, write_tiny_dataset
from tests.helpers import ON_CPU, load_json

SOURCES = {
    "hashed_package/__init__.py": "",
    "hashed_package/model.py": "import torch\nfrom .layers import GAIN\n\ndef create():\n    import hashed_loss\n",
    "hashed_package/layers.py": 'def scale(x):\n    """Scale."""\n    return x\n\nGAIN = 1\n',
    "hashed_package/plots.py": "COLOR = 1\n",
    "hashed_loss.py": "WEIGHT = 1\n",
}
MODEL_SOURCE = """
from lightning_modules import ScaleNet


class Weighted(ScaleNet):
    def compute_losses(self, batch):
        return {"loss": 1 * super().compute_losses(batch)["loss"]}
"""


@pytest.fixture
def hash_sources(tmp_path_factory):
    def write_and_hash(sources):
        root = tmp_path_factory.mktemp("sources")
        for file_name, source in sources.items():
            (root / file_name).parent.mkdir(exist_ok=True)
            (root / file_name).write_bytes(source.encode())
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(root)
            return hash_model_source(["hashed_package.model"])

    return write_and_hash


def test_source_hash_ignores_paths_line_endings_comments_and_unrelated_files(hash_sources):
    edited_sources = {
        name: f"# Comment\n{source}".replace("\n", "\r\n").replace("Scale.", "Other.")
        for name, source in SOURCES.items()
    }
    edited_sources["hashed_package/plots.py"] = "COLOR = 2\n"
    assert hash_sources(edited_sources) == hash_sources(SOURCES) != hash_model_source([])


@pytest.mark.parametrize("file_name", ["hashed_package/layers.py", "hashed_loss.py"])
def test_source_hash_covers_imported_modules(hash_sources, file_name):
    assert hash_sources(SOURCES | {file_name: SOURCES[file_name].replace("= 1", "= 2")}) != hash_sources(SOURCES)


def test_source_hash_covers_partwise_model_code_but_not_figures(tmp_path, monkeypatch):
    for directory in ("partwise/ops", "partwise/visualization"):
        shutil.copytree(source_code.PROJECT_ROOT / directory, tmp_path / directory)
    monkeypatch.setattr(source_code, "PROJECT_ROOT", tmp_path)
    compute_hash = source_code._hash_partwise_source.__wrapped__
    original_hash = compute_hash()

    (tmp_path / "partwise/visualization/charts.py").write_text("CHANGED = True")
    assert compute_hash() == original_hash
    (tmp_path / "partwise/ops/boxes.py").write_text("CHANGED = True")
    assert compute_hash() != original_hash


def run_git(directory, *arguments):
    options = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *options, *arguments], cwd=directory, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_run_records_its_commit_and_each_version_of_its_code(cli, tmp_path, monkeypatch):
    module_path = tmp_path / "code" / "weighted_scalenet.py"
    module_path.parent.mkdir()
    module_path.write_text(MODEL_SOURCE)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add a model"]):
        run_git(module_path.parent, *arguments)
    monkeypatch.syspath_prepend(module_path.parent)
    monkeypatch.setitem(sys.modules, module_path.stem, importlib.import_module(module_path.stem))
    run_directory = tmp_path / "run"
    arguments = get_train_arguments(write_tiny_dataset(tmp_path / "data"), run_directory, recipe="scalenet")
    arguments = [each for each in arguments if not each.startswith("--model.") or "backbone" in each]

    def train(epoch_count):
        settings = ["--model=weighted_scalenet.Weighted", "--model.num_views=2", f"--trainer.max_epochs={epoch_count}"]
        exit_code, _, stderr = cli(*arguments, *settings)
        assert exit_code == 0, stderr
        return load_json(run_directory / "result.json"), stderr

    first_result, _ = train(1)
    assert first_result["commit"] == run_git(module_path.parent, "rev-parse", "HEAD").strip()
    assert first_result["dirty"] is False
    assert first_result["source_hash"] != hash_model_source([])
    assert "source_hashes" not in first_result

    module_path.write_text(MODEL_SOURCE.replace("1 *", "2 *"))
    assert "model code has changed" in train(1)[1]
    assert cli("test", run_directory, "--out", tmp_path / "test", ON_CPU)[0] == 0
    resumed_result, stderr = train(2)

    assert "record both versions" in stderr
    assert resumed_result["dirty"] is True
    expected_hashes = [first_result["source_hash"], hash_model_source([module_path.stem])]
    assert resumed_result["source_hashes"] == expected_hashes
    assert resumed_result["source_hash"] not in expected_hashes
    assert load_json(tmp_path / "test" / "result.json")["source_hashes"] == expected_hashes
