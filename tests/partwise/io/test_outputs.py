import os
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from partwise import InputError
from partwise.io.files import list_files, write_json, write_text
from partwise.io.output_directory import OutputDirectory
from partwise.io.outputs import check_replaceable, find_output_files, save_contact_sheet
from tests.helpers import save_image

DATA_RECORD = {"format": 2, "fingerprint": "0a", "training_images": []}


def find_outputs(root):
    command_by_path = find_output_files(root, list_files(root))
    return {path.relative_to(root).as_posix(): command for path, command in command_by_path.items()}


def write_output(root, name, text):
    with OutputDirectory(root, "occlude").write_file(root / name) as temporary_path:
        temporary_path.write_text(text)


def test_find_output_files_separates_outputs_from_the_users_files(tmp_path):
    for name in ("cat/a.png", "runs/a/figures/scale.png", "cat/pictures/a.png.parts.jpg"):
        save_image(tmp_path / name)
    write_json(tmp_path / "runs/a/data.json", DATA_RECORD)
    write_json(tmp_path / "cat/data.json", {"images": []})
    write_json(tmp_path / "predictions.json", [{"image_id": 1, "file_name": "a.png", "label": "cat"}])
    write_text(tmp_path / "cat/predictions.json", '[\n{"file_name": "a.png", "label": "cat"}\n]\n')
    write_output(tmp_path / "L1", "test/1.png", "pixels")
    save_contact_sheet(Image.new("RGB", (8, 8)), tmp_path / "sheet.jpg")

    assert find_outputs(tmp_path) == {
        "runs/a/data.json": "train",
        "runs/a/figures/scale.png": "train",
        "cat/predictions.json": "predict",
        "cat/pictures/a.png.parts.jpg": "predict",
        "L1/test/1.png": "occlude",
        "sheet.jpg": "check",
    }
    assert find_outputs(tmp_path / "L1") == {}


def test_find_output_files_keeps_the_data_in_a_root_that_is_a_run(tmp_path):
    write_json(tmp_path / "data.json", DATA_RECORD)
    save_image(tmp_path / "figures/scale.png")
    save_image(tmp_path / "cat/a.png")

    assert find_outputs(tmp_path) == {"data.json": "train", "figures/scale.png": "train"}


@pytest.mark.parametrize("archive_name", ["format-1.zip", "format-2.zip"])
def test_find_output_files_recognizes_stored_runs_and_sweeps(tmp_path, archive_name):
    with zipfile.ZipFile(Path(__file__).parents[2] / "stored" / archive_name) as archive:
        archive.extractall(tmp_path)

    command_by_directory = {name.partition("/")[0]: command for name, command in find_outputs(tmp_path).items()}

    assert command_by_directory == {"detect": "train", "categorize": "train", "sweep": "sweep"}


@pytest.mark.parametrize("suffix", [".png", ".JPG"])
def test_contact_sheet_replaces_a_contact_sheet_but_no_photo(tmp_path, suffix):
    sheet_path = tmp_path / f"sheet{suffix}"
    sheet_path.touch()
    for side in (8, 16):
        save_contact_sheet(Image.new("RGB", (side, side)), sheet_path)

    assert Image.open(sheet_path).size == (16, 16)
    with pytest.raises(InputError, match=r"photo.*choose another --out"):
        save_contact_sheet(Image.new("RGB", (8, 8)), save_image(tmp_path / f"photo{suffix}"))


def test_check_replaceable_rejects_a_directory_and_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(InputError, match="a directory"):
        check_replaceable(tmp_path, "dashboard")
    with pytest.raises(InputError, match="not a regular file"):
        check_replaceable(tmp_path / "pipe", "dashboard")


def test_output_directory_deletes_only_its_unchanged_files(tmp_path):
    write_output(tmp_path, "edited.txt", "generated")
    with (tmp_path / ".partwise-occlude").open("a") as manifest_file:
        manifest_file.write(f'\n{"0" * 64} "cut sho')
    write_output(tmp_path, 'a "caf\u00e9".txt', "generated")
    (tmp_path / "edited.txt").write_text("edited")
    (tmp_path / "copy.txt").write_text("generated")

    OutputDirectory(tmp_path, "occlude").delete_files()

    assert [path.name for path in list_files(tmp_path)] == ["copy.txt", "edited.txt"]
