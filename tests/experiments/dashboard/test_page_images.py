import base64
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from experiments.results.images import find_differing_images
from partwise.ops.boxes import box_intersection
from tests.experiments.dashboard.page_actions import read_table, select_option, write_example
from tests.experiments.results.fake_runs import write_sweep
from tests.helpers import load_json

READ_BOXES_SCRIPT = """(elements) => elements.map((element) => {
    const { left, top, right, bottom } = element.getBoundingClientRect();
    return [left, top, right, bottom];
})"""


def write_method_sweep(root, method_count):
    write_sweep(root, [({"method": f"m{index}"}, 0, 0.5) for index in range(method_count)])
    return [root / "runs" / str(index) for index in range(method_count)]


def test_labels_neither_overlap_nor_leave_their_drawing(open_dashboard, tmp_path):
    rng = np.random.default_rng(0)
    centers = [(0, 0), (400, 300), (200, 150), (200, 4)]
    for run_directory, center in zip(write_method_sweep(tmp_path / "sweep", 4), centers, strict=True):
        corners = rng.normal(center, 15, (14, 2)).tolist()
        labels = ["wheel", "W" * 80, *["side window"] * 12]
        boxes = [((x - 20, y - 20, x + 20, y + 20), label) for (x, y), label in zip(corners, labels, strict=True)]
        write_example(run_directory, boxes, size=(400, 8) if center == centers[-1] else (400, 300))

    page = open_dashboard(tmp_path / "sweep")

    drawings = page.locator("#examples svg").all()
    assert len(drawings) == 4
    for drawing in drawings:
        bounds = np.array(drawing.evaluate(f"(element) => ({READ_BOXES_SCRIPT})([element])[0]"))
        label_boxes = np.array(drawing.locator(".label rect").evaluate_all(READ_BOXES_SCRIPT))
        text_boxes = np.array(drawing.locator(".label text").evaluate_all(READ_BOXES_SCRIPT))
        assert len(label_boxes) == 14
        assert np.triu(box_intersection(label_boxes[:, None], label_boxes), 1).max() < 0.1
        for inner, outer in ((label_boxes, bounds), (text_boxes, label_boxes)):
            assert ((inner - outer) * (1, 1, -1, -1) > -1).all()


def test_image_opens_enlarged_and_returns_focus(open_dashboard, tmp_path):
    write_example(write_method_sweep(tmp_path / "sweep", 1)[0], [((10, 10, 50, 50), "wheel")])
    page = open_dashboard(tmp_path / "sweep")
    button = page.get_by_role("button", name="Enlarge m0")

    button.press("Enter")

    assert page.locator("dialog svg").bounding_box()["width"] > 2 * button.bounding_box()["width"]
    assert page.text_content("dialog .label") == "wheel 0.50"
    page.keyboard.press("Escape")
    assert page.is_hidden("dialog")
    assert button.evaluate("(element) => element === document.activeElement")


def test_missing_or_damaged_file_costs_only_its_panel(open_dashboard, tmp_path):
    runs = write_method_sweep(tmp_path / "sweep", 4)
    for run_directory, picture in zip(runs, "abaa", strict=True):
        write_example(run_directory, picture=picture)
    (runs[1] / "examples" / "0.jpg").unlink()
    (runs[2] / "examples" / "examples.json").write_text("[{")
    index_path = runs[3] / "examples" / "examples.json"
    index_path.write_text(index_path.read_text().replace("[]", '[{"box": [0, 0, NaN, 1], "label": "a", "score": 1}]'))
    for file_name in ("outcomes.npz", "replicates.npz"):
        (runs[0] / file_name).write_text("damaged")
    (runs[0] / "figures").mkdir()
    (runs[0] / "figures" / "votes.jpg").symlink_to("missing.jpg")
    (runs[0] / "figures" / "scale.png").write_text("damaged")

    page = open_dashboard(tmp_path / "sweep")

    assert len(read_table(page, ".mean")) == 4
    assert page.locator("#examples svg").count() == 1
    assert page.locator("#examples .placeholder", has_text="examples.json").count() == 2
    assert "outcomes.npz: cannot read" in page.inner_text("#differences")
    assert "votes.jpg: this image is missing" in page.inner_text("#figures")
    select_option(page, "Figure", "Scale ratios")
    page.get_by_text("this figure is damaged").wait_for()
    select_option(page, "Image", "b")
    assert "0.jpg: this image is missing" in page.inner_text("#examples")


def test_images_beyond_the_limits_are_reported(open_dashboard, tmp_path, monkeypatch):
    for index, run_directory in enumerate(write_method_sweep(tmp_path / "sweep", 14)):
        write_example(run_directory, picture="b" if index == 13 else "a")
        (run_directory / "figures").mkdir()
        Image.new("RGB", (8, 8)).save(run_directory / "figures" / "scale.png")
    figure_bytes = (run_directory / "figures" / "scale.png").read_bytes()
    monkeypatch.setattr("experiments.dashboard.images.MAX_FIGURE_BYTES", 2 * len(figure_bytes))
    monkeypatch.setattr("experiments.dashboard.images.MAX_EXAMPLE_IMAGES", 1)

    page = open_dashboard(tmp_path / "sweep")

    assert base64.b64decode(page.get_attribute("#figures img", "src").partition(",")[2]) == figure_bytes
    assert "the figures of 12 runs are not embedded" in page.inner_text("#figures")
    assert page.locator("#examples svg").count() == 12
    page.get_by_label("Show all 13 rows").check()
    assert page.locator("#examples svg").count() == 13
    select_option(page, "Image", "b")
    assert "The page embeds only 1 images" in page.inner_text("#examples")


@pytest.fixture
def retested_run(cli, deepvoting_run, tmp_path, monkeypatch):
    """A run, and below it a test with other scores. The cache of thumbnails is empty."""
    run = shutil.copytree(deepvoting_run, tmp_path / "runs" / "cars", ignore=shutil.ignore_patterns("tests"))
    exit_code, _, stderr = cli("test", run, "--model.true_scale=true", "--out", tmp_path / "runs" / "true-scale")
    assert exit_code == 0, stderr
    monkeypatch.setattr("experiments.dashboard.thumbnails.get_cache_root", lambda: tmp_path / "cache")
    return run


def test_difference_opens_the_images_on_which_trained_runs_differ_most(open_dashboard, retested_run, cli, tmp_path):
    retest = retested_run.with_name("true-scale")
    page = open_dashboard(retested_run.parent)
    metrics = load_json(retested_run / "result.json")["metrics"]
    assert [f"{100 * metrics[f'test/L{level}/mAP']:.1f}" for level in range(4)] in read_table(page, ".mean").values()
    assert page.locator("#examples .label").count() > 2

    page.locator("#table button.difference").nth(2).click()

    expected = find_differing_images([retested_run], [retest], level=2, count=6)
    assert page.locator("#differences h4").all_text_contents() == [f"{image.file_name}, L2" for image in expected]
    assert f"cars: score {100 * expected[0].score_a:.1f}" in page.inner_text("#differences .image-pair")
    assert page.locator("#differences image").count() == 2 * len(expected) > 0
    assert "model.true_scale false true" in " ".join(page.inner_text("#config-differences").split())
    _, *arguments = shlex.split(page.inner_text("#compare-command"))
    assert expected[0].file_name in cli(*arguments, "--count=1", "--json")[1]

    for config_path in (retested_run / "config.yaml", retest / "config.yaml"):
        config_path.write_text(config_path.read_text().replace("root: /", "root: /moved/"))
    assert open_dashboard(retested_run.parent).locator("#differences image").count() > 0
    shutil.rmtree(tmp_path / "cache")
    page = open_dashboard(retested_run.parent)
    assert page.locator("#differences h4").count() > 0
    assert "was not found" in page.inner_text("#differences .notes")
