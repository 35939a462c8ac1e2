"""Isolates the tests from the network and the user's caches, and provides a tiny backbone, datasets and runs."""

import atexit
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TEMPORARY_ROOT = Path(tempfile.mkdtemp(prefix="partwise-tests-"))
atexit.register(shutil.rmtree, TEMPORARY_ROOT, ignore_errors=True)
for variable_name in list(os.environ):
    if variable_name.startswith(("WANDB_", "SLURM_")):
        del os.environ[variable_name]
# Libraries read these variables when they are imported.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_CACHE=str(TEMPORARY_ROOT / "hub"),
    PARTWISE_CACHE=str(TEMPORARY_ROOT / "cache"),
    TORCH_HOME=str(TEMPORARY_ROOT / "torch"),
    OMP_NUM_THREADS="1",  # Tests run in parallel, and multithreaded sums would round differently on each machine.
    ORT_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    WANDB_CONFIG_DIR=str(TEMPORARY_ROOT / "wandb"),
    WANDB_CACHE_DIR=str(TEMPORARY_ROOT / "wandb"),
    NETRC=str(TEMPORARY_ROOT / "netrc"),
    COLUMNS="200",
)

import pytest  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402

from datamodules.synthetic.datamodules import write_synthetic_vehicles  # noqa: E402
from experiments.cli import main  # noqa: E402
from tests.helpers import (  # noqa: E402
    BACKBONE,
    DETECT_ARGS,
    PART_SHARING_ARGS,
    SMALL_RUN_ARGUMENTS,
    fit_batch_norm_statistics,
    get_model_arguments,
    write_color_class_dataset,
    write_color_voc_dataset,
    write_hub_weights,
    write_shape_dataset,
)

torch.set_num_threads(1)  # A pytest plugin may have imported torch before OMP_NUM_THREADS was set.
from tests.stored.archives import unpack_archive  # noqa: E402

STORED_ARCHIVE_PATHS = sorted(Path(__file__).parent.glob("stored/format-*.zip"))


def train_run(recipe, data_root, parent_directory, arguments):
    run_directory = parent_directory / "run"
    assert main(["train", recipe, f"--data.root={data_root}", f"--out={run_directory}", *arguments]) == 0
    return run_directory


@pytest.fixture(scope="session", autouse=True)
def backbone_weights_path():
    """Seeded random weights for `BACKBONE`, in the hub's cache."""
    torch.manual_seed(0)
    model = timm.create_model(BACKBONE, zero_init_last=False)
    fit_batch_norm_statistics(model)
    return write_hub_weights(TEMPORARY_ROOT / "hub", BACKBONE, model.state_dict())


@pytest.fixture(scope="session")
def real_data():
    """The directory of the real datasets. Tests that use it are skipped if it is missing."""
    root = Path(os.environ.get("PARTWISE_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not root.is_dir():
        pytest.skip("the real datasets are missing; set PARTWISE_TEST_DATA to their directory")
    return root


@pytest.fixture(scope="session")
def edge_case_dataset(real_data, tmp_path_factory):
    """Real images and annotations in the variants that tools and cameras write, and corrupt ones."""
    script_path = real_data.parent / "tools" / "make_awkward.py"
    if not script_path.exists():
        pytest.skip(f"{script_path} is missing")
    output_directory = tmp_path_factory.mktemp("edge-cases")
    subprocess.run([sys.executable, script_path, real_data / "car-parts", output_directory], check=True)
    return output_directory


@pytest.fixture(scope="session")
def vehicle_dataset(tmp_path_factory):
    """A small COCO dataset of synthetic vehicles. Tests that change it must copy it."""
    root = tmp_path_factory.mktemp("vehicles")
    write_synthetic_vehicles(root, num_train=40, num_test=7)
    return root


@pytest.fixture(scope="session")
def shape_dataset(tmp_path_factory):
    """A COCO dataset of rectangles with three colored parts. Tests that change it must copy it."""
    return write_shape_dataset(tmp_path_factory.mktemp("shapes"), {"train": 40, "test": 10})


@pytest.fixture(scope="session")
def color_class_dataset(tmp_path_factory):
    """Class directories in which a small colored square decides the class. Tests that change them must copy them."""
    return write_color_class_dataset(tmp_path_factory.mktemp("colors"), {"train": 24, "test": 7})


@pytest.fixture(scope="session")
def color_voc_dataset(tmp_path_factory):
    """A multi-label dataset of colored squares in VOC's layout. Tests that change it must copy it."""
    return write_color_voc_dataset(tmp_path_factory.mktemp("voc") / "VOC2007", {"train": 36, "val": 18, "test": 21})


@pytest.fixture(scope="session")
def deepvoting_run(backbone_weights_path, vehicle_dataset, tmp_path_factory):
    """A finished DeepVoting+ run. Tests that change it must copy it."""
    arguments = [*SMALL_RUN_ARGUMENTS, "--trainer.max_epochs=40", "--trainer.check_val_every_n_epoch=20"]
    return train_run("deepvoting-plus", vehicle_dataset, tmp_path_factory.mktemp("trained"), arguments)


@pytest.fixture(scope="session")
def detect_run(backbone_weights_path, shape_dataset, tmp_path_factory):
    """A finished `detect` run. Tests that change it must copy it."""
    arguments = [*get_model_arguments(DETECT_ARGS), "--trainer.max_epochs=6", "--data.val_fraction=0.2"]
    return train_run("detect", shape_dataset, tmp_path_factory.mktemp("detect"), arguments)


@pytest.fixture(scope="session")
def categorizer_run(backbone_weights_path, color_voc_dataset, tmp_path_factory):
    """A finished `categorize` run. Tests that change it must copy it."""
    arguments = get_model_arguments(PART_SHARING_ARGS)
    return train_run("categorize", color_voc_dataset, tmp_path_factory.mktemp("categorizer"), arguments)


@pytest.fixture(scope="session", params=STORED_ARCHIVE_PATHS, ids=lambda path: path.stem)
def stored_archive(request, tmp_path_factory):
    """A tiny model of every kind, two run directories and a sweep directory, as each format stored them."""
    return unpack_archive(request.param, tmp_path_factory.mktemp("stored"))


@pytest.fixture(autouse=True)
def remove_log_handlers():
    """Remove the command's log handlers after each test, since pytest closes the stderr that they write to."""
    yield
    logging.getLogger("partwise").handlers.clear()


@pytest.fixture
def cli(capsys):
    """A function that runs the command in this process, and returns its exit code, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return exit_code, captured.out, captured.err

    return run_command


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
