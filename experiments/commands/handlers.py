"""One function per subcommand, whose docstring is its help text.

Each imports what it needs when it is called, so that `--help` and `list` do not import torch.
"""

import json
from argparse import Namespace

from experiments import catalog
from partwise.errors import InputError, check_argument


def run_train(arguments: Namespace) -> None:
    """Train a recipe, then test it. Run it again to resume."""
    recipe_path = catalog.find_recipe(arguments.recipe)  # Before the imports, so that a typo is reported at once
    from experiments.commands.train import train_recipe
    from experiments.tables import print_result

    result = train_recipe(recipe_path, arguments.out, arguments.overrides)
    if result is not None:
        print_result(result)
        print(f"The run is in {arguments.out}")


def print_recipe_help(arguments: Namespace) -> None:
    recipe_path = catalog.find_recipe(arguments.recipe)
    from experiments.config.help import format_recipe_help

    print(format_recipe_help(recipe_path, arguments.overrides))


def run_test(arguments: Namespace) -> None:
    """Score a trained run or every trial of a sweep, on other data or with other test-time settings."""
    from experiments.sweep_directory import MANIFEST_NAME

    if (arguments.run / MANIFEST_NAME).exists():
        from experiments.commands.retest import retest_sweep

        retest_sweep(arguments.run, arguments.overrides, arguments.out, arguments.json)
        return

    from experiments.commands.evaluate import evaluate_run
    from experiments.tables import print_result

    output_directory, result = evaluate_run(arguments.run, arguments.overrides, arguments.out)
    if result is None:
        return
    if arguments.json:
        print(json.dumps(result))
    else:
        print_result(result)
        print(f"The scores and figures are in {output_directory}")


def run_predict(arguments: Namespace) -> None:
    """Detect the parts in images, or predict their categories."""
    from experiments.commands.predict import predict_images

    counts = predict_images(
        arguments.run,
        arguments.images,
        arguments.out,
        write_visualizations=not arguments.no_pictures,
        threshold=arguments.threshold,
        device=arguments.device,
        explain=arguments.explain,
        annotations_path=arguments.annotations,
    )
    noun = "image" if counts.predicted == 1 else "images"
    print(f"The predictions for {counts.predicted} {noun} are in {arguments.out}")
    if counts.invalid:
        raise InputError(
            f"{counts.invalid} of the {sum(counts)} images got no predictions because of the errors above; replace or "
            "remove those files"
        )


def run_export(arguments: Namespace) -> None:
    """Write a trained model as an ONNX file, for images of one size."""
    from partwise.exporting import export

    width, height = arguments.size
    output_names = export(arguments.run, arguments.out, (width, height))
    print(f"{arguments.out} takes an image of {height} x {width} x 3 bytes, and returns {', '.join(output_names)}")


def run_score(arguments: Namespace) -> None:
    """Score any detector's COCO results with the PASCAL VOC protocol."""
    from experiments.tables import format_percent, print_table
    from partwise.metrics.coco_results import score_files

    check_argument(0 < arguments.iou <= 1, "--iou", arguments.iou, "more than 0 and at most 1")
    class_aps = score_files(arguments.ground_truth, arguments.detections, arguments.iou, arguments.interpolation)
    mean_ap = sum(class_aps.values()) / len(class_aps)
    if arguments.json:
        print(json.dumps({"mAP": mean_ap, "AP": class_aps}))
        return
    title = f"{arguments.interpolation} AP in %, at IoU {arguments.iou}"
    class_rows = [(name, format_percent(ap)) for name, ap in class_aps.items()]
    print_table(title, ["Category", "AP"], class_rows, [("mAP", format_percent(mean_ap))])


def run_check(arguments: Namespace) -> None:
    """Show what a recipe would read from a dataset, without training."""
    recipe_path = catalog.find_recipe(arguments.recipe)
    from experiments.commands.check import check_dataset

    check_dataset(recipe_path, arguments.overrides, arguments.out, as_json=arguments.json)


def run_occlude(arguments: Namespace) -> None:
    """Write a dataset's test images at occlusion levels 1 to 3, in COCO format."""
    from experiments.commands.occlude import export_levels
    from experiments.config import load_config

    overrides = ["--data.levels=[1,2,3]", *arguments.overrides]
    if arguments.occluders:
        overrides.append(f"--data.occluders={arguments.occluders}")
    config = load_config(catalog.find_recipe("deepvoting"), overrides)
    for level_directory in export_levels(config.data, arguments.out):
        print(level_directory)


def run_sweep(arguments: Namespace) -> None:
    """Run a grid or a search of trials. Run it again to resume."""
    sweep_path = catalog.find_sweep(arguments.sweep)
    from experiments.sweeping import reporting, running, wandb_sweeps
    from partwise.io.outputs import check_replaceable

    scheduler = running.plan_sweep(sweep_path, arguments.out, arguments.overrides)
    if arguments.dry_run:
        reporting.print_plan(scheduler)
    elif arguments.export:
        wandb_sweeps.export_sweep(scheduler.planner.sweep, sweep_path, arguments.out, arguments.export)
        print(f"Register it with: wandb sweep --project NAME {arguments.export}")
    elif arguments.workspace:
        workspace_url = wandb_sweeps.save_workspace(scheduler.planner.sweep, scheduler.example_trial)
        print(f"The workspace is {workspace_url}")
    elif arguments.only:
        trial = wandb_sweeps.run_single_trial(scheduler.planner, arguments.only)
        print(f"The run is in {scheduler.directory.get_run_path(trial.name)}")
    else:
        check_replaceable(scheduler.directory.dashboard_path, "dashboard")  # It is written after the last trial.
        running.run_sweep(scheduler, arguments.address)
        print(f"The dashboard is {scheduler.directory.dashboard_path}")


def run_status(arguments: Namespace) -> None:
    """Show the progress of a sweep's trials, from any terminal."""
    from experiments.commands.status import print_status

    print_status(arguments.sweep, arguments.json)


def run_results(arguments: Namespace) -> None:
    """Write one row for each run, with its settings and metrics as columns."""
    from experiments.commands.results import write_results

    write_results(arguments.directories, arguments.out)


def run_table(arguments: Namespace) -> None:
    """Print the means of runs and their differences from a baseline, as Markdown, LaTeX or CSV."""
    from experiments.commands.results import load_tables, write_tables

    write_tables(load_tables(arguments), arguments.format, arguments.out)


def run_figure(arguments: Namespace) -> None:
    """Draw the test images on which each variant gains and loses most against the baseline."""
    from experiments.commands.figure import write_figure
    from experiments.commands.results import load_tables

    output_path = arguments.out or arguments.directories[0] / "figure.png"
    write_figure(load_tables(arguments), output_path, arguments.gains, arguments.losses, arguments.overrides)
    print(f"The figure is {output_path}")


def run_compare(arguments: Namespace) -> None:
    """Draw the test images on which two runs differ most."""
    from experiments.commands.compare import compare_runs

    compare_runs(
        arguments.run_a,
        arguments.run_b,
        arguments.level,
        arguments.count,
        arguments.out,
        arguments.json,
        arguments.overrides,
    )


def run_dashboard(arguments: Namespace) -> None:
    """Compare runs on one self-contained HTML page."""
    from experiments.dashboard import write_dashboard

    output_path = arguments.out or arguments.directories[0] / "dashboard.html"
    if arguments.watch:
        from experiments.dashboard import watch_dashboard

        watch_dashboard(arguments.directories, output_path)
        return
    write_dashboard(arguments.directories, output_path)
    print(f"The dashboard is {output_path}")


def run_download(arguments: Namespace) -> None:
    """Download and extract a public dataset. Run it again to resume."""
    from datamodules.download import download

    download(arguments.name, arguments.out, arguments.mirror)
    print(f"The data is in {arguments.out}")


def run_list(arguments: Namespace) -> None:
    """List the recipes, the sweeps and the datasets."""
    from experiments.tables import print_table

    print_table("Recipes", ["Name", "Description"], catalog.list_recipes().items(), is_numeric=False)
    print_table(
        "Sweeps",
        ["Name", "Description"],
        catalog.list_builtin_configs(catalog.SWEEP_DIRECTORY).items(),
        is_numeric=False,
    )
    for annotation_kind, options in catalog.DATA_OPTIONS_BY_ANNOTATION.items():
        title = f"Data with {annotation_kind} (the layout is detected by default)"
        print_table(title, ["Option", "Description"], options.items(), is_numeric=False)
    print(f"`partwise download` fetches {', '.join(catalog.DOWNLOADS)}.")


def run_demo(arguments: Namespace) -> None:
    """Run a small sweep of both methods on built-in synthetic data."""
    from experiments.sweeping import running
    from partwise.io.outputs import check_replaceable

    scheduler = running.plan_sweep(catalog.DEMO_PATH, arguments.out, arguments.overrides)
    check_replaceable(scheduler.directory.dashboard_path, "dashboard")
    running.run_sweep(scheduler)
    print(f"The dashboard is {scheduler.directory.dashboard_path}")
