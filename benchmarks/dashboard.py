"""Times building and opening a dashboard of synthetic detector runs. Opening it requires chromium."""

import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import yaml
from playwright.sync_api import sync_playwright

from benchmarks.inputs import Inputs
from benchmarks.measuring import CLI, BenchmarkRow, Cost, measure_command, measure_job
from benchmarks.timing import measure_seconds
from experiments.results.bootstrap import Replicates, write_replicates
from experiments.results.images import SampleRecord, write_outcomes
from experiments.results.resampling import NUM_REPLICATES
from partwise.io.files import write_json, write_text
from partwise.metrics.outcomes import Outcomes

NUM_LEVELS = 4
NUM_TEST_IMAGES = 250
METRIC_NAMES = ["mAP", *(f"AP/part {part_index}" for part_index in range(18))]
METRIC_KEYS = [f"test/L{level}/{name}" for level in range(NUM_LEVELS) for name in METRIC_NAMES]
DROPOUTS = (0.0, 0.1, 0.2, 0.3, 0.4)
NUM_SEEDS = 5
NUM_STEPS = 20


def _write_random_outcomes(
    run_directory: Path, metrics: dict[str, float], records: list[SampleRecord], rng: np.random.Generator
) -> None:
    replicates = {
        key: Replicates("images", NUM_TEST_IMAGES, rng.normal(value, 0.02, NUM_REPLICATES))
        for key, value in metrics.items()
    }
    write_replicates(run_directory, replicates)
    outcomes = Outcomes([], np.arange(len(records)), rng.random(len(records)), {}, {}, np.empty((0, 7)))
    write_outcomes(run_directory, outcomes, records)


def write_runs(root: Path, scale: int, figure_path: Path) -> None:
    """Write `100 * scale` run directories with random metrics and outcomes, each with its own `figure_path`."""
    rng = np.random.default_rng(0)
    records = [
        SampleRecord(f"{index:012}", f"test/{index}.jpg", level, f"{index:012}")
        for level in range(NUM_LEVELS)
        for index in range(NUM_TEST_IMAGES)
    ]
    kernel_sizes = range(3, 3 + 8 * scale, 2)
    settings = itertools.product(kernel_sizes, DROPOUTS, range(NUM_SEEDS))
    for run_index, (kernel_size, dropout, seed) in enumerate(settings):
        run_directory = root / str(run_index)
        model = {"class_path": "DeepVoting", "init_args": {"kernel_size": kernel_size, "dropout": dropout}}
        write_text(run_directory / "config.yaml", yaml.safe_dump({"seed_everything": seed, "model": model}))
        curve_rows = "".join(f"{step},{rng.random()},{rng.random()}\n" for step in range(NUM_STEPS))
        write_text(run_directory / "metrics.csv", f"step,train/loss,val/mAP\n{curve_rows}")
        metrics = {key: rng.random() for key in METRIC_KEYS}
        write_json(run_directory / "result.json", {"format": 2, "metrics": metrics})
        _write_random_outcomes(run_directory, metrics, records, rng)
        (run_directory / "figures").mkdir()
        (run_directory / "figures" / "votes.jpg").write_bytes(figure_path.read_bytes() + str(run_index).encode())


def _create_parsing_job(root: Path) -> Callable[[], None]:
    def parse_files() -> None:
        for run_directory in root.glob("*/"):
            yaml.load((run_directory / "config.yaml").read_bytes(), Loader=yaml.CSafeLoader)
            json.loads((run_directory / "result.json").read_bytes())
            (run_directory / "metrics.csv").read_bytes().split()

    return parse_files


def _measure_page_load_seconds(page_path: Path, ready_selector: str, scrolls_to_chart: bool = False) -> float:
    """Return the time until the page has an element that matches `ready_selector`."""
    with sync_playwright() as playwright:
        is_root = os.geteuid() == 0  # Chromium's sandbox does not start as root.
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), chromium_sandbox=not is_root)
        page = browser.new_page()

        def open_page() -> None:
            page.goto(page_path.as_uri())
            if scrolls_to_chart:
                page.evaluate("document.querySelector('.chart').scrollIntoView()")
            page.wait_for_selector(ready_selector, state="attached")

        return measure_seconds(open_page)


def benchmark_dashboard(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Compare building the page with only parsing its input files, and opening it with only loading Plotly."""
    from plotly.offline import get_plotlyjs

    root = inputs.root / f"runs-{scale}"
    size = f"{100 * scale:,} runs"
    figure_path = next((inputs.get_part_dataset(1, 1) / "test").iterdir())
    write_runs(root, scale, figure_path)
    build_cost = measure_command("dashboard", root)
    parsing_seconds = measure_job(_create_parsing_job, root).seconds
    yield BenchmarkRow("Dashboard", CLI, size, build_cost, "Parsing the files", parsing_seconds)

    if shutil.which("chromium"):
        write_text(root / "plotly.html", f"<meta charset=utf-8><script>{get_plotlyjs()}</script>")
        plotly_seconds = _measure_page_load_seconds(root / "plotly.html", "body")
        # The page is busy from when it has painted its table and controls until it has drawn its charts.
        usable_seconds = _measure_page_load_seconds(root / "dashboard.html", "main[aria-busy]")
        chart_seconds = _measure_page_load_seconds(
            root / "dashboard.html", "main[aria-busy=false]", scrolls_to_chart=True
        )
        for interface, seconds in (("Browser, usable", usable_seconds), ("Browser, all charts", chart_seconds)):
            load_cost = Cost(seconds, float("nan"))
            yield BenchmarkRow("Dashboard", interface, size, load_cost, "Plotly alone", plotly_seconds)
