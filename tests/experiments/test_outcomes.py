"""The outcomes, replicates and costs that a test stores, and `partwise compare`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import partwise
from datamodules import CategoryData
from experiments.results.bootstrap import Estimate, compare_groups, read_replicates
from experiments.results.images import read_outcomes, read_test_images
from experiments.training.tested_samples import describe_samples
from lightning_modules.categorization.base import CategorizationModule
from partwise.errors import InputError
from partwise.metrics.categorization_evaluator import CategorizationEvaluator
from partwise.metrics.outcomes import compute_metrics
from partwise.saving import load_model
from tests.experiments.run_files import load_metrics
from tests.helpers import ON_CPU, load_json, make_noise_image


@pytest.fixture
def retest(cli, tmp_path):
    def run_test(run_directory, name, *settings):
        exit_code, _, stderr = cli("test", run_directory, "--out", tmp_path / name, ON_CPU, *settings)
        assert exit_code == 0, stderr
        return tmp_path / name

    return run_test


@pytest.mark.parametrize("run_name", ["deepvoting_run", "detect_run", "categorizer_run"])
def test_stored_outcomes_give_every_reported_metric_and_each_has_replicates(request, run_name):
    run_directory = request.getfixturevalue(run_name)
    expected = {key: value for key, value in load_metrics(run_directory).items() if key.startswith("test/")}

    actual = compute_metrics(read_outcomes(run_directory))

    assert {key: float(np.float32(value)) for key, value in actual.items()} == expected
    replicates = read_replicates(run_directory)
    assert replicates.keys() == expected.keys()
    assert all(np.isfinite(entry.values).all() for entry in replicates.values())
    result = load_json(run_directory / "result.json")
    assert result["num_parameters"] > result["num_trainable_parameters"] > 0
    assert result["inference_ms"] > 0


def test_parameter_counts_are_those_of_the_saved_network(deepvoting_run):
    parameters = list(load_model(deepvoting_run).parameters())
    result = load_json(deepvoting_run / "result.json")
    assert result["num_parameters"] == sum(parameter.numel() for parameter in parameters)
    assert result["num_trainable_parameters"] == sum(each.numel() for each in parameters if each.requires_grad)


def test_stored_predictions_are_those_of_the_saved_model(detect_run, shape_dataset):
    image = read_test_images(detect_run)[0]

    expected = partwise.load(detect_run, device="cpu")(shape_dataset / image.file_name)[0].above()

    assert image.level == 0
    confident = image.predictions[: len(expected)]
    assert [prediction.label for prediction in confident] == list(expected.labels) != []
    np.testing.assert_allclose([prediction.box for prediction in confident], expected.boxes, atol=1.5)


def test_compare_draws_the_most_different_images_of_paired_tests(cli, retest, deepvoting_run, tmp_path):
    other_run = retest(deepvoting_run, "true-scale", "--model.true_scale=true", "--data.levels=[0,2]")

    exit_code, stdout, stderr = cli(
        "compare", deepvoting_run, other_run, "--count=3", "--json", "--out", tmp_path / "c"
    )

    assert exit_code == 0, stderr
    scores_a, scores_b = (
        {(image.file_name, image.level): image.score for image in read_test_images(run)}
        for run in (deepvoting_run, other_run)
    )
    expected = sorted((abs(scores_a[key] - score) for key, score in scores_b.items() if score >= 0), reverse=True)[:3]
    rows = json.loads(stdout)
    assert [abs(row["score_a"] - row["score_b"]) for row in rows] == expected
    assert all(Image.open(row["figure"]).width > 1000 for row in rows)
    assert "--level must be" in cli("compare", deepvoting_run, other_run, "--level=1")[2]

    # Other levels make another test set, whose images are still resampled in the same way.
    first, second = (read_replicates(run)["test/L0/mAP"] for run in (deepvoting_run, other_run))
    assert first.num_images == 7
    assert compare_groups({0: Estimate(0, first)}, {0: Estimate(0, second)}).kind == "images"
    first_result, second_result = (load_json(run / "result.json") for run in (deepvoting_run, other_run))
    assert first_result["test_fingerprint"] != second_result["test_fingerprint"]
    assert first_result["source_hash"] == second_result["source_hash"]


def test_compare_draws_categorizers_until_their_data_changes(
    cli, retest, categorizer_run, color_voc_dataset, tmp_path, monkeypatch
):
    data_root = shutil.copytree(color_voc_dataset, tmp_path / "VOC2007")
    update = CategorizationEvaluator.update
    monkeypatch.setattr(CategorizationEvaluator, "update", lambda self, ids, s, labels: update(self, ids, -s, labels))
    negated_run = retest(categorizer_run, "negated", f"--data.root={data_root}")
    fingerprints = {load_json(run / "result.json")["test_fingerprint"] for run in (categorizer_run, negated_run)}
    assert len(fingerprints) == 1

    exit_code, stdout, stderr = cli("compare", negated_run, categorizer_run, "--count=2")

    assert exit_code == 0, stderr
    assert "JPEGImages/" in stdout
    assert sorted(path.name for path in negated_run.glob("comparisons/*/*.jpg")) == ["01.jpg", "02.jpg"]
    assert "same score on every test image" in cli("compare", negated_run, negated_run)[1]
    image_path = data_root / read_test_images(negated_run)[0].file_name
    make_noise_image(0, Image.open(image_path).size).save(image_path)
    assert "have changed since" in cli("compare", negated_run, categorizer_run)[2]


def test_compare_rejects_runs_on_other_images(cli, deepvoting_run, categorizer_run, tmp_path):
    assert "no test image in common" in cli("compare", deepvoting_run, categorizer_run)[2]
    assert "no result.json" in cli("compare", deepvoting_run, tmp_path)[2]


def test_evaluator_without_outcomes_stores_none(cli, retest, categorizer_run, monkeypatch):
    class CountingEvaluator:
        sample_count = 0

        def update(self, sample_ids, scores, signed_labels):
            self.sample_count += len(sample_ids)

        def compute(self, stage):
            return {f"{stage}/mAP": 1 / self.sample_count}

    retest(categorizer_run, "test")
    monkeypatch.setattr(CategorizationModule, "create_evaluator", lambda self: CountingEvaluator())
    monkeypatch.setattr(CategorizationModule, "prepare_inference", lambda self, sample: self.model)

    test_directory = retest(categorizer_run, "test")

    assert load_metrics(test_directory) == {"test/mAP": pytest.approx(1 / 21)}
    assert "inference_ms" not in load_json(test_directory / "result.json")
    assert read_replicates(test_directory) == {}
    assert read_test_images(test_directory) == []
    assert "no per-image outcomes" in cli("compare", test_directory, categorizer_run)[2]


def test_metric_that_a_subclass_redefines_has_no_replicates(retest, categorizer_run, monkeypatch):
    compute = CategorizationEvaluator.compute
    monkeypatch.setattr(CategorizationEvaluator, "compute", lambda *args: compute(*args) | {"test/mAP": 0.123})

    replicates = read_replicates(retest(categorizer_run, "test"))

    assert "test/mAP_11point" in replicates
    assert "test/mAP" not in replicates


def test_windows_and_copies_share_a_source_and_have_distinct_keys(color_class_dataset):
    first, second, third = CategoryData(color_class_dataset).test_samples[:3]
    window = replace(first, window=(0, 0, 9, 9))
    duplicate = replace(first, path=first.path.with_name("duplicate.png"))
    flipped = replace(second, path=second.path.with_stem(f"{second.path.stem}_flipped"), digest="f" * 64, thumbnail=b"")

    records = describe_samples([first, window, duplicate, second, flipped, third], str(color_class_dataset))

    source_ids = [record.source_id for record in records]
    assert [source_ids.index(source_id) for source_id in source_ids] == [0, 0, 0, 3, 3, 5]
    assert len({record.key for record in records}) == 6


@pytest.mark.parametrize("read_file", [read_replicates, read_test_images])
def test_truncated_file_is_an_input_error(categorizer_run, tmp_path, read_file):
    for path in categorizer_run.glob("*.npz"):
        (tmp_path / path.name).write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"npz: cannot read"):
        read_file(tmp_path)
