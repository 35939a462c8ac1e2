from pathlib import Path

from experiments.results.collecting import RunRecord
from experiments.results.factors import find_factors


def create_record(settings, fingerprint="same"):
    config = {"model.class_path": "lightning_modules.Detect", **settings}
    return RunRecord(Path("run"), "finished", config, result={"data_fingerprint": fingerprint})


def test_find_factors_ignores_worker_count_and_keys_that_older_runs_lack():
    records = [
        create_record({}),
        create_record({"data.num_workers": 0, "optimizer": None}),
        create_record({"data.num_workers": 4, "optimizer": None}),
    ]

    assert find_factors(records) == [{"model": "Detect"}] * 3


def test_find_factors_distinguishes_default_from_named_class():
    records = [create_record({"optimizer": None}), create_record({"optimizer.class_path": "torch.optim.SGD"})]

    assert find_factors(records) == [{"optimizer": "null"}, {"optimizer": "torch.optim.SGD"}]


def test_find_factors_distinguishes_runs_on_different_data():
    records = [create_record({}, fingerprint="first"), create_record({}, fingerprint="second")]

    assert find_factors(records) == [{"data version": "first"}, {"data version": "second"}]
