"""The parser of the `partwise` command line."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from experiments import catalog
from experiments.commands import handlers

SETTINGS_EPILOG = "Any setting can be given as --section.key VALUE, such as --data.root DIR or --model.kernel_size 11."
CLASS_OPTIONS = ("--model", "--data", "--optimizer", "--lr_scheduler")
TOP_LEVEL_OPTIONS = (
    "--config",
    "--seed_everything",
    "--init_from",
    "--best_metric",
    "--best_mode",
    "--lr_scheduler_interval",
)
MODEL_PATH_HELP = "a run directory, or its model directory"
RESULT_DIRECTORIES_HELP = "runs, sweeps, or directories that contain them"
TABLE_LIST_OPTIONS = (
    ("--metric", "metrics", "METRIC", "such as test/mAP, test/L2/mAP or inference_ms"),
    ("--rows", "rows", "AXIS", "factors, level or metric; every other factor that varies is added"),
    ("--columns", "columns", "AXIS", "factors, level or metric, outermost first"),
    ("--extra", "extras", "COST", "costs to show beside the scores, such as num_parameters and inference_ms"),
    ("--merge", "merge", "FACTOR", "factors whose values may share a mean"),
)

Subparsers = Any  # argparse does not export the type.


class _RecipeHelpRequested(Exception):
    """Ends parsing before argparse reports a missing --out."""


class _RecipeHelpAction(argparse.Action):
    """`--help` of `train`, which also lists the settings of a recipe that precedes it."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *args: Any, **_: Any) -> None:
        parser.print_help()
        if namespace.recipe is None:
            parser.exit()
        raise _RecipeHelpRequested(namespace)


def _add_command(
    subparsers: Subparsers,
    name: str,
    handler: Callable[[argparse.Namespace], None],
    accepts_settings: bool = False,
    add_help: bool = True,
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name,
        help=handler.__doc__,
        description=handler.__doc__,
        epilog=SETTINGS_EPILOG if accepts_settings else None,
        allow_abbrev=False,
        add_help=add_help,
    )
    parser.set_defaults(run_command=handler, accepts_settings=accepts_settings, module_names=[])
    return parser


def _add_import_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="module_names",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that defines a saved model's class; can be repeated",
    )


def _add_training_commands(subparsers: Subparsers) -> None:
    train = _add_command(subparsers, "train", handlers.run_train, accepts_settings=True, add_help=False)
    train.add_argument(
        "-h", "--help", action=_RecipeHelpAction, nargs=0, help="show this help; after a recipe, list its settings too"
    )
    train.add_argument("recipe", help="a name from `partwise list`, or a YAML file")
    train.add_argument("--out", type=Path, required=True, help="the run directory")
    _add_import_option(train)

    test = _add_command(subparsers, "test", handlers.run_test, accepts_settings=True)
    test.add_argument("run", type=Path, help="a run directory, or a sweep directory to retest every trial")
    test.add_argument("--out", type=Path, help="the output directory (default: a new one in RUN/tests)")
    test.add_argument("--json", action="store_true", help="print the result as JSON")
    _add_import_option(test)


def _add_inference_commands(subparsers: Subparsers) -> None:
    predict = _add_command(subparsers, "predict", handlers.run_predict)
    predict.add_argument("run", type=Path, help=MODEL_PATH_HELP)
    predict.add_argument("images", type=Path, nargs="+", help="image files and directories")
    predict.add_argument("--out", type=Path, required=True, help="the directory for predictions.json and pictures/")
    predict.add_argument(
        "--annotations",
        type=Path,
        metavar="TRUTH.json",
        help="a COCO file whose image and category ids the detections get (default: the file name is the image id)",
    )
    predict.add_argument(
        "--threshold",
        type=float,
        help="the minimum confidence of a drawn detection (default: 0.5), or its score if the model has no confidence",
    )
    predict.add_argument("--explain", action="store_true", help="show the votes or the parts behind the scores")
    predict.add_argument("--no-pictures", action="store_true", help="write predictions.json only")
    predict.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    _add_import_option(predict)

    export = _add_command(subparsers, "export", handlers.run_export)
    export.add_argument("run", type=Path, help=MODEL_PATH_HELP)
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx", help="the file to write")
    export.add_argument(
        "--size",
        type=int,
        nargs=2,
        default=[640, 480],
        metavar=("WIDTH", "HEIGHT"),
        help="the input size in pixels (default: 640 480)",
    )
    _add_import_option(export)

    score = _add_command(subparsers, "score", handlers.run_score)
    score.add_argument("ground_truth", type=Path, help="COCO annotations")
    score.add_argument("detections", type=Path, help="a COCO results list")
    score.add_argument("--iou", type=float, default=0.5, help="the minimum IoU of a true positive (default: 0.5)")
    score.add_argument(
        "--interpolation",
        choices=("all-point", "11-point"),
        default="all-point",
        help="of the precision-recall curve (default: %(default)s)",
    )
    score.add_argument("--json", action="store_true", help='print {"mAP", "AP"} as fractions')


def _add_sweep_commands(subparsers: Subparsers) -> None:
    sweep = _add_command(subparsers, "sweep", handlers.run_sweep, accepts_settings=True)
    sweep.add_argument(
        "sweep", help="a name from `partwise list`, or a YAML file; --sweep.KEY VALUE overrides its keys"
    )
    sweep.add_argument("--out", type=Path, required=True, help="the sweep directory")
    sweep.add_argument("--address", help="the address of a Ray cluster (default: start Ray on this machine)")
    sweep.add_argument("--dry-run", action="store_true", help="validate and list the trials without running them")
    sweep.add_argument("--export", type=Path, metavar="FILE", help="only write a W&B sweep file for `wandb agent`")
    sweep.add_argument("--workspace", action="store_true", help="only save a W&B workspace for the sweep")
    sweep.add_argument("--only", metavar="JSON", help="run one trial without Ray, as an exported sweep's agents do")

    status = _add_command(subparsers, "status", handlers.run_status)
    status.add_argument("sweep", type=Path, metavar="SWEEP_DIR", help="a sweep directory")
    status.add_argument("--json", action="store_true", help="print the trials as JSON")

    demo = _add_command(subparsers, "demo", handlers.run_demo, accepts_settings=True)
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), help="the sweep directory (default: %(default)s)")


def _add_selection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", type=Path, nargs="+", help=RESULT_DIRECTORIES_HELP)
    parser.add_argument("--preset", metavar="SWEEP", help="take the defaults from the `table` of this sweep or file")
    parser.add_argument(
        "--baseline",
        dest="baselines",
        action="append",
        metavar="[FACTOR=]VALUE",
        help="compare with the runs that have this value and otherwise equal factors; can be repeated",
    )
    parser.add_argument(
        "--filter",
        dest="filters",
        action="append",
        metavar="FACTOR=VALUE[,VALUE]",
        help="show only these values of a factor, of level or of seed; can be repeated",
    )


def _add_table_commands(subparsers: Subparsers) -> None:
    results = _add_command(subparsers, "results", handlers.run_results)
    results.add_argument("directories", type=Path, nargs="+", help=RESULT_DIRECTORIES_HELP)
    results.add_argument("--out", type=Path, metavar="FILE", help="a .csv or .json file (default: CSV on stdout)")

    table = _add_command(subparsers, "table", handlers.run_table)
    _add_selection_options(table)
    for option, destination, metavar, help_text in TABLE_LIST_OPTIONS:
        table.add_argument(option, dest=destination, action="extend", nargs="*", metavar=metavar, help=help_text)
    table.add_argument("--mean-over", metavar="AXIS", help="add the mean over a factor or level; or none")
    table.add_argument("--no-baseline", action="store_true", help="show no differences")
    table.add_argument("--detail", choices=("mean", "interval", "difference"), help="how much a cell shows")
    table.add_argument("--format", choices=("markdown", "latex", "csv"), help="default: by --out, or else markdown")
    table.add_argument("--out", type=Path, metavar="FILE", help="the file to write (default: stdout)")

    figure = _add_command(subparsers, "figure", handlers.run_figure, accepts_settings=True)
    _add_selection_options(figure)
    figure.add_argument("--gains", type=int, default=3, help="improved images in a row (default: %(default)s)")
    figure.add_argument("--losses", type=int, default=1, help="degraded images in a row (default: %(default)s)")
    figure.add_argument(
        "--out", type=Path, metavar="FILE", help="a .png or .pdf file (default: figure.png in the first directory)"
    )


def _add_result_commands(subparsers: Subparsers) -> None:
    dashboard = _add_command(subparsers, "dashboard", handlers.run_dashboard)
    dashboard.add_argument("directories", type=Path, nargs="+", help=RESULT_DIRECTORIES_HELP)
    dashboard.add_argument("--out", type=Path, help="the HTML file (default: dashboard.html in the first directory)")
    dashboard.add_argument("--watch", action="store_true", help="rewrite the page whenever a run changes")

    compare = _add_command(subparsers, "compare", handlers.run_compare, accepts_settings=True)
    compare.add_argument("run_a", type=Path, metavar="RUN_A", help="a run directory")
    compare.add_argument("run_b", type=Path, metavar="RUN_B", help="a run with the same test images")
    compare.add_argument("--level", type=int, help="an occlusion level (default: all)")
    compare.add_argument("--count", type=int, default=12, help="the number of images (default: %(default)s)")
    compare.add_argument("--out", type=Path, metavar="DIR", help="the output directory")
    compare.add_argument("--json", action="store_true", help="print the images and their scores as JSON")


def _add_data_commands(subparsers: Subparsers) -> None:
    check = _add_command(subparsers, "check", handlers.run_check, accepts_settings=True)
    check.add_argument("recipe", help="a name from `partwise list`, or a YAML file")
    check.add_argument("--out", type=Path, metavar="FILE", help="the contact sheet (default: a temporary file)")
    check.add_argument("--json", action="store_true", help="print the classes, images and skipped files as JSON")
    _add_import_option(check)

    occlude = _add_command(subparsers, "occlude", handlers.run_occlude, accepts_settings=True)
    occlude.add_argument("--out", type=Path, required=True, help="the directory for L1/, L2/ and L3/")
    occlude.add_argument("--occluders", help="VOC masks, COCO masks or transparent PNGs (default: generated shapes)")

    download = _add_command(subparsers, "download", handlers.run_download)
    download.add_argument("name", help=", ".join(catalog.DOWNLOADS))
    download.add_argument("--out", type=Path, required=True, help="the directory to pass as --data.root")
    download.add_argument("--mirror", metavar="URL", help="a directory on another server with the same archives")

    _add_command(subparsers, "list", handlers.run_list)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("partwise", description="Detect object parts, and categorize images by parts.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_training_commands(subparsers)
    _add_inference_commands(subparsers)
    _add_sweep_commands(subparsers)
    _add_table_commands(subparsers)
    _add_result_commands(subparsers)
    _add_data_commands(subparsers)
    return parser


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the command's own arguments, and the settings with their values from anywhere in `argv`.

    The settings that select a class come first, since the others are that class's arguments.
    """
    command_arguments: list[str] = []
    class_overrides: list[str] = []
    other_overrides: list[str] = []
    remaining_arguments = iter(argv)
    for argument in remaining_arguments:
        option, separator, _ = argument.partition("=")
        is_dotted_option = option.startswith("--") and "." in option
        if not is_dotted_option and option not in CLASS_OPTIONS + TOP_LEVEL_OPTIONS:
            command_arguments.append(argument)
            continue
        overrides = class_overrides if option in CLASS_OPTIONS else other_overrides
        overrides.append(argument)
        if not separator:
            overrides.append(next(remaining_arguments, ""))
    return command_arguments, class_overrides + other_overrides


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Return the command's arguments, its handler as `run_command`, and the settings as `overrides`."""
    parser = build_parser()
    command_arguments, overrides = _split_overrides(argv)
    try:
        arguments, unknown_arguments = parser.parse_known_args(command_arguments)
    except _RecipeHelpRequested as request:
        arguments = request.args[0]
        arguments.run_command = handlers.print_recipe_help
        unknown_arguments = []
    arguments.overrides = overrides + unknown_arguments
    if arguments.overrides and not arguments.accepts_settings:
        parser.error(f"unrecognized arguments: {' '.join(arguments.overrides)}")
    return arguments
