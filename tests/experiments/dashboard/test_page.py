import itertools
import time

import numpy as np
import pytest
import scipy.stats

from experiments.dashboard import watch_dashboard, write_dashboard
from experiments.progress import RunProgress, write_progress
from experiments.sweep_directory import SweepDirectory, TrialStatus
from partwise.io.files import write_json
from tests.experiments.dashboard.page_actions import (
    MARKUP_NAMES,
    get_chart,
    read_table,
    select_option,
    toggle_values,
    write_curve,
    write_example,
)
from tests.experiments.results.fake_runs import create_level_metrics, write_run, write_sweep

METHODS = ("KVC", "VT", "DeepVoting")
SEED_OFFSETS = (-0.04, 0.0, 0.04)


def compute_score(method, budget, seed, level):
    return 0.95 - 0.3 * level * METHODS.index(method) / 2 - budget / 1e5 + SEED_OFFSETS[seed]


@pytest.fixture(scope="module")
def grid_directory(tmp_path_factory):
    """A sweep whose intervals reach beyond 0 and 100 %. KVC has no curves and no examples."""
    trials = []
    for method, budget, seed in itertools.product(METHODS, (100, 500), range(3)):
        scores = [compute_score(method, budget, seed, level) for level in range(4)]
        metrics = create_level_metrics(*scores) | create_level_metrics(*scores, name="AP/wheel")
        trials.append(({"method": method, "model.budget": budget}, seed, metrics))
    root = write_sweep(tmp_path_factory.mktemp("grid"), trials, {"rows": "method", "columns": "level"})
    for index, (factors, seed, _) in enumerate(trials):
        if factors["method"] != "KVC":
            write_curve(root / "runs" / str(index), [0.9, 0.01 + seed / 10])
            write_example(root / "runs" / str(index))
    return root


def test_view_survives_reload_and_opens_from_its_url(open_dashboard, grid_directory):
    page = open_dashboard(grid_directory)
    default_table = read_table(page, ".mean")

    select_option(page, "Metric", "test/AP/wheel")
    select_option(page, "Baseline", "method = VT")
    toggle_values(page, "method", "KVC", "DeepVoting")
    toggle_values(page, "Columns", "level", "model.budget")
    toggle_values(page, "level", "L2")
    select_option(page, "Second run", "7")
    expected_text = page.inner_text("main")
    url = page.url
    assert read_table(page, ".difference") == {"KVC": ["+30.0 ± 0.0 ↑ †"] * 2, "DeepVoting": ["-30.0 ± 0.0 ↓ †"] * 2}

    page.reload()
    assert page.inner_text("main") == expected_text
    page.get_by_role("button", name="Reset view").click()
    assert read_table(page, ".mean") == default_table
    page.goto(url)
    page.wait_for_function("() => document.querySelector('#table-title').textContent.includes('wheel')")
    assert page.inner_text("main") == expected_text


def test_url_with_unknown_names_is_reported(open_dashboard, grid_directory):
    page = open_dashboard(grid_directory)

    page.goto(f"{page.url}#metric=__proto__&rows=<b>&baseline=method%3DDVC&meanOver=x&firstRun=y&task=z&curve=%ZZ")

    assert "no run has: z; __proto__; <b>; x; method=DVC; and 1 more" in page.inner_text("#view .note")
    assert len(read_table(page, ".mean")) == 6


def test_controls_keep_keyboard_focus(open_dashboard, grid_directory):
    page = open_dashboard(grid_directory)
    selects = page.locator("select:visible").all()
    assert len(selects) >= 8

    for select in selects:
        element = select.element_handle()
        element.press("ArrowDown")
        assert element.evaluate("(select) => select === document.activeElement")
        page.keyboard.press("ArrowUp")

    page.locator('summary[aria-label^="method: "]').press("Enter")
    page.get_by_label("KVC", exact=True).wait_for()
    for key in ("Tab", "Tab", "Space", "Tab", "Space", "Escape"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.ariaLabel") == "method: KVC, VT"


def test_narrow_viewport_keeps_row_names_in_view(open_dashboard, grid_directory, page):
    page.set_viewport_size({"width": 390, "height": 700})
    open_dashboard(grid_directory, with_charts=True)
    get_chart(page, "occlusion")
    row_name = page.locator("#table tbody th").first
    expected_left = row_name.bounding_box()["x"]

    scroll_left = page.eval_on_selector("#results .scroll", "(box) => { box.scrollLeft = 999; return box.scrollLeft }")

    assert scroll_left > 100
    assert row_name.bounding_box()["x"] == pytest.approx(expected_left, abs=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_charts_have_correct_values_ranges_and_one_color_per_method(open_dashboard, grid_directory):
    page = open_dashboard(grid_directory, with_charts=True)

    def get_colors():
        charts = [get_chart(page, name)[0] for name in ("occlusion", "budget", "curves", "class-ap")]
        traces = [trace for trace in itertools.chain(*charts) if "name" in trace]
        return {(trace["name"].partition(" ·")[0], trace["line"]["color"]) for trace in traces}

    traces, y_range = get_chart(page, "occlusion")
    scores = [100 * compute_score("VT", 100, seed, 2) for seed in range(3)]
    low, high = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    assert (traces[2]["y"][2], traces[2]["error_y"]["array"][2]) == pytest.approx((np.mean(scores), (high - low) / 2))
    assert y_range == [0, 100]
    assert get_chart(page, "curves")[1][0] == 0
    assert get_chart(page, "budget")[0][0]["y"] == pytest.approx([94.9, 94.5])
    assert "No values for: KVC · budget 100; KVC · budget 500." in page.inner_text("#curves")
    assert "No predictions on this image from: KVC" in page.inner_text("#examples")
    assert "74.0" in page.inner_text("#papers")
    colors = get_colors()
    assert len(colors) == len({color for _, color in colors}) == len(METHODS)

    toggle_values(page, "method", "DeepVoting")

    [(_, color)] = get_colors()
    assert ("DeepVoting", color) in colors
    assert set(page.eval_on_selector_all(".swatch", "(all) => all.map((one) => one.getAttribute('style'))")) == {
        f"background: {color}"
    }


def test_curves_of_unequal_or_damaged_seeds_are_smooth_and_no_series_is_dropped(open_dashboard, tmp_path):
    trials = [({"model.kernel_size": size}, seed, 0.5) for size in range(14) for seed in range(2)]
    root = write_sweep(tmp_path / "sweep", trials)
    for index in range(len(trials)):
        steps = np.arange(200 if index % 2 else 331)
        write_curve(root / "runs" / str(index), 10 + index % 2 - steps / 100)
    write_curve(root / "runs" / "2", [0.9, "nan", "inf", 0.5])
    (root / "runs" / "4" / "metrics.csv").write_text("step,train/loss\n0,text\n")
    page = open_dashboard(root, with_charts=True)

    (_, mean_trace, longer_trace, *_), _ = get_chart(page, "curves")

    assert mean_trace["y"] == pytest.approx(10.5 - np.array(mean_trace["x"]) / 100)
    assert (mean_trace["x"][-1], longer_trace["x"][-1]) == (199, 330)
    assert "In no mean, since they lack this curve: 4." in page.inner_text("#curves")
    assert "metrics.csv: cannot read" in page.inner_text("#curves")
    assert page.locator("#curves .legend li").count() == 12
    page.locator("#curves").get_by_label("Show all 14 series").check()
    assert len({trace["line"]["color"] for trace in get_chart(page, "curves")[0] if "name" in trace}) == 14


def test_names_and_logs_stay_text(open_dashboard, tmp_path):
    trials = [
        ({"method": name}, 0, create_level_metrics(0.5, 0.4) | {f"test/L0/AP/{name}": 0.5}) for name in MARKUP_NAMES
    ]
    directory = SweepDirectory(write_sweep(tmp_path / "sweep", [*trials, *[({"method": "x"}, 0, None)] * 2]))
    directory.write_manifest(MARKUP_NAMES[0], {}, directory.read_manifest()["trials"])
    directory.write_final_status("3", TrialStatus.FAILED)
    directory.get_log_path("3").write_text(MARKUP_NAMES[0])
    write_example(directory.get_run_path("0"), [((0, 0, 9, 9), MARKUP_NAMES[0])])
    write_run(directory.root / "truncated", 0.5)
    (directory.root / "truncated" / "result.json").write_text("{")

    page = open_dashboard(directory.root, with_charts=True)

    get_chart(page, "class-ap")
    assert page.inner_text("#summary") == "3 finished runs · 1 failed · 1 not started · 1 unreadable"
    assert page.text_content("#unfinished pre") == page.inner_text("h1") == MARKUP_NAMES[0]
    assert page.locator("#occlusion .legend li").all_text_contents() == MARKUP_NAMES
    assert sorted(page.locator("#class-ap .xtick").all_text_contents()) == sorted(MARKUP_NAMES)
    assert page.title() != "run"
    assert page.locator("img, a").count() == 0


def write_running_trial(run_directory, epoch):
    write_run(run_directory, 0.5)
    (run_directory / "result.json").unlink()
    (run_directory / "model").rmdir()
    write_json(run_directory / "data.json", {})
    write_curve(run_directory, [1 / (index + 1) for index in range(epoch)])
    metrics = {"train/loss": 1 / epoch}
    write_progress(
        run_directory, RunProgress("training", time.time(), "node", 1, "cuda:1", epoch, 8, epoch, 8, None, 90, metrics)
    )


def test_watch_keeps_open_page_current_without_losing_its_view(page, tmp_path, monkeypatch):
    root = write_sweep(tmp_path / "sweep", [({"method": method}, 0, None) for method in METHODS])
    page_path = tmp_path / "page.html"
    write_running_trial(root / "runs" / "1", epoch=2)

    def run_scenario():
        page.goto(page_path.as_uri())
        assert "training · epoch 2 of 8 · train/loss 0.5 · 2 min left · cuda:1 on node" in page.inner_text(
            "#unfinished"
        )
        [trace], _ = get_chart(page, "curves")
        assert (trace["name"], trace["y"], trace["line"]["dash"]) == ("VT (running), seed 0", [1, 0.5], "dot")
        toggle_values(page, "method", "VT")
        modification_time = page_path.stat().st_mtime_ns
        yield

        assert page_path.stat().st_mtime_ns == modification_time
        write_run(root / "runs" / "0", 0.1)
        write_run(root / "runs" / "1", 0.5)
        yield

        page.wait_for_selector("#table .mean")
        assert read_table(page, ".difference") == {"VT": ["+40.0"]}
        assert page.evaluate("document.activeElement.ariaLabel") == "method: VT"
        assert get_chart(page, "curves")[0][1]["line"]["color"] == trace["line"]["color"]
        write_dashboard([root], page_path)  # As a sweep does when it ends
        yield

        assert '"isWatched":true' in page_path.read_text()
        raise KeyboardInterrupt

    steps = run_scenario()
    monkeypatch.setattr("experiments.dashboard.page.sleep", lambda _: next(steps))
    with pytest.raises(KeyboardInterrupt):
        watch_dashboard([root], page_path)

    page.get_by_text("No longer updated").wait_for()


def test_dashboard_command_writes_to_output_path(cli, grid_directory, tmp_path):
    exit_code, _, _ = cli("dashboard", grid_directory, "--out", tmp_path / "page.html")

    assert exit_code == 0
    assert "DeepVoting" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("options", [[], ["--watch"]])
@pytest.mark.parametrize(("name", "message"), [(".", "found no run"), ("missing", "no such directory")])
def test_dashboard_command_rejects_directory_without_runs(cli, tmp_path, name, message, options):
    exit_code, _, stderr = cli("dashboard", tmp_path / name, *options)

    assert exit_code == 1
    assert message in stderr
