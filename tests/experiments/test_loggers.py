"""The curves and figures that a module passes to the loggers of a stock Trainer, or of a recipe."""

import csv
import json

import pytest
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

from datamodules import CategoryData, PartData
from experiments.training.tracking import DISABLED_ENDPOINT_URL, import_wandb
from lightning_modules import DeepVotingPlus, PartSharing
from tests.experiments.run_files import get_train_arguments, load_metric_rows, load_metrics, read_wandb_record
from tests.helpers import DEEPVOTING_ARGS, PART_SHARING_ARGS, QUIET_TRAINER_ARGS


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def create_trainer(logger, **arguments):
    return Trainer(**QUIET_TRAINER_ARGS | {"logger": logger, "accelerator": "cpu", "devices": 1, **arguments})


@pytest.fixture
def run_detector_test(deepvoting_run, vehicle_dataset):
    def run_test(logger):
        module = DeepVotingPlus(**DEEPVOTING_ARGS)
        module.load_model(deepvoting_run)
        create_trainer(logger).test(module, PartData(vehicle_dataset, levels=[0]), verbose=False)

    return run_test


def test_csv_logger_gets_the_curves_and_figures_of_the_command(categorizer_run, color_voc_dataset, tmp_path):
    module = PartSharing(**PART_SHARING_ARGS)
    data = CategoryData(color_voc_dataset)
    trainer = create_trainer(CSVLogger(tmp_path, name="", version=""), max_epochs=-1)

    trainer.fit(module, data)
    trainer.test(module, data, verbose=False)

    logged_rounds = [row for row in read_csv(tmp_path / "metrics.csv") if row["train/error"]]
    assert len(logged_rounds) == len(load_metric_rows(categorizer_run))
    for directory_name in ("figures", "examples"):
        assert list_file_names(tmp_path / directory_name) == list_file_names(categorizer_run / directory_name)
    assert [row["name"] for row in read_csv(tmp_path / "ap.csv")] == ["blue", "green", "red"]


def test_tensorboard_logger_gets_figures_examples_and_ap_table(run_detector_test, tmp_path):
    pytest.importorskip("tensorboardX")

    run_detector_test(TensorBoardLogger(tmp_path))

    events = b"".join(path.read_bytes() for path in tmp_path.rglob("events.*"))
    assert all(tag in events for tag in (b"test/L0/mAP", b"figures/detections", b"examples/0", b"wheel | L0"))


def test_stock_wandb_logger_gets_figures_overlays_and_ap_table(run_detector_test, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    wandb = import_wandb()
    settings = wandb.Settings(mode="offline", console="off", x_stats_coreweave_metadata_base_url=DISABLED_ENDPOINT_URL)
    logger = WandbLogger(save_dir=tmp_path, settings=settings)

    try:
        run_detector_test(logger)
    finally:
        wandb.teardown()

    record = read_wandb_record(tmp_path)
    assert all(text in record for text in ("test/L0/mAP", "figures/heatmaps", "boxes2D", "table-file"))


def test_module_creates_no_report_without_a_logger(run_detector_test, monkeypatch):
    calls = []
    monkeypatch.setattr(DeepVotingPlus, "create_report", calls.append)

    run_detector_test(logger=False)

    assert calls == []


def test_recipe_logger_is_used_beside_the_runs_own(cli, vehicle_dataset, tmp_path):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path), "name": "logs"}}

    assert (
        cli(*get_train_arguments(vehicle_dataset, tmp_path / "run", f"--trainer.logger={json.dumps(logger)}"))[0] == 0
    )

    log_directory = tmp_path / "logs" / "version_0"
    rows = read_csv(log_directory / "metrics.csv")
    expected_losses = [float(row["train/loss"]) for row in load_metric_rows(tmp_path / "run")]
    assert [float(row["train/loss"]) for row in rows if row["train/loss"]] == pytest.approx(expected_losses)
    assert float(rows[-1]["test/L0/mAP"]) == pytest.approx(load_metrics(tmp_path / "run")["test/L0/mAP"])
    assert list_file_names(log_directory / "figures") == list_file_names(tmp_path / "run" / "figures")
