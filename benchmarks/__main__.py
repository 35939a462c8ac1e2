"""Time every feature through each of its interfaces at two input sizes, against a baseline or a lower bound."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import booster, dashboard, data, models, scoring, sweeping
from benchmarks.inputs import Inputs
from benchmarks.measuring import BenchmarkRow
from benchmarks.timing import print_report

# Each function takes the inputs and a multiple of the small input's size, and yields rows.
BENCHMARKS = {
    "starting": data.benchmark_startup,
    "reading": data.benchmark_reading,
    "occluding": data.benchmark_occlusion,
    "features": models.benchmark_feature_pass,
    "training": models.benchmark_training,
    "scoring": scoring.benchmark_scoring,
    "predicting": models.benchmark_prediction,
    "explaining": models.benchmark_explanation,
    "boosting": booster.benchmark_boosting,
    "sweeping": sweeping.benchmark_sweep,
    "status": sweeping.benchmark_status,
    "dashboard": dashboard.benchmark_dashboard,
}
HEADINGS = ["", "Interface", "Size", "Seconds", "GB", "Baseline", "Seconds", "Ratio"]


def format_number(value: float) -> str:
    """Format `value` with fewer decimals as it grows. NaN, which means not measured, gives an empty string."""
    if math.isnan(value):
        return ""
    if value > 20:
        return f"{value:.0f}"
    if value > 5:
        return f"{value:.1f}"
    return f"{value:.2f}"


def format_row(row: BenchmarkRow) -> list[str]:
    return [
        row.feature,
        row.interface,
        row.size,
        format_number(row.cost.seconds),
        format_number(row.cost.gigabytes),
        row.baseline,
        format_number(row.baseline_seconds),
        format_number(row.cost.seconds / row.baseline_seconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="the benchmarks to run")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="multiples of the small input's size")
    args = parser.parse_args()

    table_rows = []
    with tempfile.TemporaryDirectory() as directory:
        inputs = Inputs(Path(directory))
        for name in args.only:
            for scale in args.scales:
                for row in BENCHMARKS[name](inputs, scale):
                    cells = format_row(row)
                    print(" | ".join(cells), file=sys.stderr, flush=True)
                    table_rows.append(cells)
    print_report("Synthetic inputs, empty caches", HEADINGS, table_rows)


if __name__ == "__main__":
    main()
