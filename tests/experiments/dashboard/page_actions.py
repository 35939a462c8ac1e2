"""Operating and reading the dashboard in a browser, and writing the files that only the dashboard reads."""

import numpy as np
from PIL import Image

from experiments.results.bootstrap import Replicates, write_replicates
from partwise.io.files import write_json, write_text

MARKUP_NAMES = ["<img src=x onerror=document.title='run'></script>", "=1+1|a_b & 50%", '<a href="x">c</a> {\\d}']


def select_option(page, label, option):
    page.get_by_role("combobox", name=label, exact=True).select_option(label=option)


def toggle_values(page, label, *values):
    """Click the checkboxes of `values` in the dropdown `label`."""
    summary = page.locator(f'summary[aria-label^="{label}: "]')
    summary.click()
    for value in values:
        page.get_by_role("group", name=label, exact=True).get_by_label(value, exact=True).click()
    summary.press("Escape")


def read_table(page, selector):
    """Return the text of the element that matches `selector` in each cell of the results table, by row label."""
    script = """(rows, selector) => rows.map(({ cells: [heading, ...cells] }) =>
        [heading.textContent, cells.map((cell) => cell.querySelector(selector)?.textContent)])"""
    return dict(page.eval_on_selector_all("#table tbody tr", script, selector))


def get_chart(page, section_id):
    """Return the traces that Plotly drew, and the range of its y axis."""
    page.eval_on_selector(f"#{section_id} .chart", "(chart) => chart.scrollIntoView()")
    page.wait_for_function("() => !isDrawing")
    return page.eval_on_selector(f"#{section_id} .chart", "(chart) => [chart.data, chart._fullLayout.yaxis.range]")


def export_table(page, format_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=format_name).click()
    return download.value.path().read_text("utf-8-sig")


def write_curve(run_directory, losses, steps=None):
    rows = zip(range(len(losses)) if steps is None else steps, losses, strict=True)
    write_text(run_directory / "metrics.csv", "step,train/loss\n" + "".join(f"{step},{loss}\n" for step, loss in rows))


def write_random_replicates(run_directory, metrics, rng, key="images", deviation=0.03):
    replicates = {name: Replicates(key, 16, rng.normal(value, deviation, 20)) for name, value in metrics.items()}
    write_replicates(run_directory, replicates)


def write_example(run_directory, boxes=(), picture="a", size=(400, 300)):
    """Write one example image. Each of `boxes` is an `xyxy` box and a label."""
    detections = [{"box": list(box), "label": label, "score": 0.5} for box, label in boxes]
    example = {"file": "0.jpg", "picture": picture, "size": size, "title": picture, "note": "", "boxes": detections}
    write_json(run_directory / "examples" / "examples.json", [example])
    Image.fromarray(np.full((30, 40, 3), 128, np.uint8)).save(run_directory / "examples" / "0.jpg")
