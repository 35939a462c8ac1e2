"""Runs the manual's commands and programs with a tiny backbone, on tiny datasets under the names that it uses."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from experiments import catalog
from tests.helpers import BACKBONE, CATEGORY_RECIPES, DETECT_ARGS, ON_CPU, PART_SHARING_ARGS, load_json

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]

COMMON_ARGUMENTS = [f"--model.backbone={BACKBONE}", ON_CPU]
DETECTOR_ARGUMENTS = ["--trainer.max_steps=2", "--data.levels=[0,3]"]
ARGUMENTS_BY_RECIPE = {
    "detect": ["--model.num_views=1", "--model.object_size=96"],
    "faster-rcnn-fpn": ["--model.image_size=96"],
}
CATEGORIZER_ARGUMENTS = [
    "--model.image_size=96",
    "--model.num_candidates=100",
    "--model.rounds=5",
    "--model.global_rounds=5",
]
SWEEP_ARGUMENTS = ["--sweep.seeds=[0]", "--sweep.grid.model.budget=[4]", "--sweep.gpus=0"]
PYTHON_REPLACEMENTS = {
    "Detect()": f"Detect(**{DETECT_ARGS | {'num_views': 1}})",
    "PartSharing()": f"PartSharing(**{PART_SHARING_ARGS})",
    "max_epochs=50": "max_steps=2",
}


def find_code_blocks(page):
    """Return the language and code of each block, except for Slurm scripts, which need a cluster."""
    blocks = re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if "#SBATCH" not in code]


def write_box_csv(coco_path, csv_path):
    """Convert the annotations of the shape dataset to the CSV file that the example of a custom reader expects."""
    lines = ["file,part,x1,y1,x2,y2\n"]
    for annotation in load_json(coco_path)["annotations"]:
        file_name = f"train/{annotation['image_id'] - 1}.png"
        left, top, width, height = annotation["bbox"]
        lines.append(f"{file_name},{annotation['category_id']},{left},{top},{left + width},{top + height}\n")
    csv_path.write_text("".join(lines))


@pytest.fixture
def docs_workspace(shape_dataset, color_class_dataset, color_voc_dataset, tmp_path, monkeypatch):
    """Change to a working directory with the datasets and files that the manual names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # The command adds the working directory.
    link_targets = {
        "car-parts": shape_dataset,
        "cub-small": shape_dataset,
        "new-photos": shape_dataset / "test",
        "my-classes": color_class_dataset,
        "VOC2007": color_voc_dataset,
    }
    for name, target in link_targets.items():
        Path(name).symlink_to(target)
    shutil.copytree(shape_dataset, "my-photos")
    write_box_csv(shape_dataset / "train.json", Path("my-photos/boxes.csv"))
    Image.open(shape_dataset / "test" / "0.png").save("a.jpg")

    Path("voc2007-small").mkdir()
    for occluder_index in range(8):
        occluder = Image.new("RGBA", (40, 40), (30 * occluder_index, 90, 0, 255)).rotate(45, expand=True)
        occluder.save(f"voc2007-small/{occluder_index}.png")


def add_small_run_arguments(arguments, page):
    """Return the `arguments` of a command with overrides that make it fast. Only the README's sweep is run."""
    command = arguments[0]
    if command == "train":
        recipe = arguments[1]
        if recipe in CATEGORY_RECIPES:
            return [*arguments, *COMMON_ARGUMENTS, *CATEGORIZER_ARGUMENTS]
        return [*arguments, *COMMON_ARGUMENTS, *DETECTOR_ARGUMENTS, *ARGUMENTS_BY_RECIPE.get(recipe, [])]
    if command == "sweep":
        if page.name == "README.md":
            return [*arguments, *COMMON_ARGUMENTS, *CATEGORIZER_ARGUMENTS, *SWEEP_ARGUMENTS]
        return [*arguments, "--dry-run"]
    return arguments


def run_python_block(code):
    """Execute `code`. If its first line is a comment such as `# my_models.py`, write it to that file instead."""
    file_name_match = re.match(r"# (\w+\.py)\n", code)
    if file_name_match:
        Path(file_name_match[1]).write_text(code)
        return
    for original, replacement in PYTHON_REPLACEMENTS.items():
        code = code.replace(original, replacement)
    exec(code, {"__name__": __name__})


def run_shell_block(cli, code, page):
    """Run the `partwise` commands in `code`, and check that its `make` targets exist."""
    for line in code.replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["partwise", *arguments]:
                exit_code, _, stderr = cli(*add_small_run_arguments(arguments, page))
                assert exit_code == 0, f"{line}\n{stderr}"
            case ["make", target, *_]:
                assert f"\n{target}:" in (REPOSITORY_ROOT / "Makefile").read_text()


def run_yaml_block(cli, code, page):
    """Run `code` as a sweep if it names a recipe, and otherwise as a recipe."""
    Path("file.yaml").write_text(code)
    command = "sweep" if "recipe:" in code else "train"
    run_shell_block(cli, f"partwise {command} file.yaml --data.root my-photos --out out", page)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_page_examples_run(cli, docs_workspace, page, request):
    if page.name == "python.md":
        Path("runs").mkdir()
        Path("runs/mine").symlink_to(request.getfixturevalue("detect_run"))
        Path("runs/classes").symlink_to(request.getfixturevalue("categorizer_run"))

    for language, code in find_code_blocks(page):
        if language == "python":
            run_python_block(code)
        elif language == "yaml":
            run_yaml_block(cli, code, page)
        else:
            run_shell_block(cli, code, page)


def get_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_page_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_path = page.parent / relative_path if relative_path else page
        assert target_path.exists()
        if anchor:
            assert anchor in get_heading_anchors(target_path)


def test_manual_mentions_every_recipe_and_sweep():
    manual_text = "".join(page.read_text("utf-8") for page in PAGES)
    names = [*catalog.list_recipes(), *catalog.list_builtin_configs(catalog.SWEEP_DIRECTORY)]

    assert [name for name in names if f"`{name}`" not in manual_text] == []
