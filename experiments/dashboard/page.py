"""Renders the runs, with all scripts and images embedded, as one HTML file."""

import json
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from jinja2 import Environment, FileSystemLoader
from plotly.offline import get_plotlyjs

from experiments.dashboard.page_data import ASSETS_DIRECTORY, PageDataCollector
from partwise.errors import InputError
from partwise.io.files import write_text
from partwise.io.outputs import check_replaceable

MIN_WATCH_INTERVAL_SECONDS = 3
MAX_WATCH_DUTY_CYCLE = 0.2  # The fraction of the time that watching may spend on reading and writing

logger = logging.getLogger("partwise")


def _write_page(page_data: dict[str, Any], output_path: Path, is_watched: bool = False) -> None:
    check_replaceable(output_path, "dashboard")
    version = uuid.uuid4().hex if is_watched else None
    data_json = json.dumps(page_data | {"isWatched": is_watched, "version": version}, separators=(",", ":"))
    template = Environment(loader=FileSystemLoader(ASSETS_DIRECTORY), autoescape=True).get_template("page.html")
    page = template.render(
        title=page_data["title"],
        data_json=data_json.replace("<", r"\u003c"),  # No name can then end the <script> element.
        is_watched=is_watched,
        version=version,
        plotly=get_plotlyjs(),
    )
    write_text(output_path, page)


def write_dashboard(roots: Sequence[Path], output_path: Path) -> None:
    """Write the dashboard of all runs under `roots` to `output_path`, which may hold an earlier dashboard."""
    check_replaceable(output_path, "dashboard")
    _write_page(PageDataCollector(roots).collect(), output_path)


def _get_modification_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def watch_dashboard(roots: Sequence[Path], output_path: Path) -> None:
    """Rewrite the dashboard whenever a run under `roots` changes, until the process is interrupted.

    An open page follows the file. The last version is a static page.
    """
    check_replaceable(output_path, "dashboard")
    collector = PageDataCollector(roots)
    page_data = collector.collect()
    _write_page(page_data, output_path, is_watched=True)
    written_state = (page_data, _get_modification_time(output_path))
    print(f"The dashboard is {output_path}. It follows the runs until you press Ctrl-C.", flush=True)
    busy_seconds = 0.0
    last_error = ""
    try:
        while True:
            sleep(max(MIN_WATCH_INTERVAL_SECONDS, busy_seconds / MAX_WATCH_DUTY_CYCLE - busy_seconds))
            start_time = monotonic()
            try:
                page_data = collector.collect()
                last_error = ""
            except (InputError, OSError) as error:  # A directory may be in the middle of a copy or a deletion.
                if str(error) != last_error:
                    logger.warning("The dashboard keeps its earlier runs: %s", error)
                last_error = str(error)
            # A sweep that ends replaces the file with a static page.
            if (page_data, _get_modification_time(output_path)) != written_state:
                _write_page(page_data, output_path, is_watched=True)
                written_state = (page_data, _get_modification_time(output_path))
            busy_seconds = min(monotonic() - start_time, MIN_WATCH_INTERVAL_SECONDS)
    finally:
        _write_page(page_data, output_path)
