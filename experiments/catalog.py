"""The recipes, sweeps and datasets that ship with Partwise. Listing them does not import torch."""

from pathlib import Path

from partwise.errors import InputError, format_suggestion

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
SWEEP_DIRECTORY = Path(__file__).with_name("sweeps")
DEMO_PATH = Path(__file__).with_name("demo.yaml")

DETECTION_DATA_OPTIONS = {
    "--data.layout coco": "COCO JSON, as annotation tools export it",
    "--data.layout yolo": "YOLO boxes, polygons or poses, with data.yaml or classes.txt",
    "--data.layout labelme": "LabelMe JSON, one file for each image",
    "--data.layout voc": "VOC XML, with <part> elements or a flat list of boxes",
    "--data.layout pascal-part": "PASCAL-Part's MATLAB files",
    "--data.layout cub": "CUB-200-2011's part keypoints",
    "--data.layout vehicles": "VehicleSemanticPart, with VehicleOcclusion if it is present",
    "--data VehicleSemanticPart": "The same, always with synthetic occlusion",
    "--data VehicleOcclusion": "The same, always with VehicleOcclusion's images",
    "--data SyntheticVehicles": "Built-in synthetic images; takes no --data.root",
}
CATEGORIZATION_DATA_OPTIONS = {
    "--data.layout folders": "One directory per class, with or without train and test splits (--data ClassFolders)",
    "--data.layout csv": "Label tables, with one column of classes or a 0/1 column for each",
    "--data.layout lists": "Lists of paths, each with a class index or in a class directory (--data MIT67)",
    "--data.layout voc": "PASCAL VOC's class lists; voc2007 or voc2012 selects the year (--data VOC)",
    "--data.layout cub": "CUB-200-2011's species (--data CUB)",
    "--data.layout willow": "Willow Actions, with one sample per person (--data WillowActions)",
    "--data SyntheticBodies": "Built-in synthetic images of four vehicle types; takes no --data.root",
}
DATA_OPTIONS_BY_ANNOTATION = {
    "annotated parts": DETECTION_DATA_OPTIONS,
    "image-level labels": CATEGORIZATION_DATA_OPTIONS,
}
DOWNLOADS = ("voc2007", "voc2012", "mit67", "willow", "cub")


def list_builtin_configs(directory: Path) -> dict[str, str]:
    """Return the description of each YAML file in `directory`, which is its first line, by name."""
    descriptions = {}
    for path in sorted(directory.glob("*.yaml"), key=lambda path: path.stem):
        first_line = path.read_text("utf-8").splitlines()[0]
        descriptions[path.stem] = first_line.removeprefix("# ")
    return descriptions


def list_recipes() -> dict[str, str]:
    return list_builtin_configs(RECIPE_DIRECTORY)


def _find_config(name_or_path: str, builtin_directory: Path, kind: str) -> Path:
    builtin_names = list_builtin_configs(builtin_directory)
    if name_or_path in builtin_names:
        return builtin_directory / f"{name_or_path}.yaml"
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        suggestion = format_suggestion(path.name, builtin_names)
        raise InputError(f"'{name_or_path}' is neither a {kind} nor a file; see `partwise list`.{suggestion}")
    return path


def find_recipe(name_or_path: str) -> Path:
    return _find_config(name_or_path, RECIPE_DIRECTORY, "recipe")


def find_sweep(name_or_path: str) -> Path:
    return _find_config(name_or_path, SWEEP_DIRECTORY, "sweep")
