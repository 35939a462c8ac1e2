"""Every file below the root is used, is skipped for a reason, or stops the run."""

import shutil

import pytest

from datamodules.readers import READERS, DatasetDirectory, read_annotations, read_labels
from partwise.errors import InputError
from tests.helpers import save_image, write_coco, write_voc_annotation

WHEEL = ("wheel", [5, 5, 20, 20])
VOC_WHEEL = ("wheel", (5, 5, 25, 25))
CVAT_XML = '<annotations><image name="{}"><box label="wheel" xtl="5" ytl="5" xbr="25" ybr="25"/></image></annotations>'


@pytest.fixture
def root(tmp_path):
    """A COCO dataset that annotates `a.png` and `b.png`."""
    for name in ("a", "b"):
        save_image(tmp_path / "images" / f"{name}.png")
    write_coco(tmp_path / "annotations.json", {"a.png": [WHEEL], "b.png": [WHEEL]})
    return tmp_path


def get_skipped_names(dataset, root):
    return {path.relative_to(root).as_posix(): reason for path, reason in dataset.skipped_files.items()}


def test_unused_files_are_listed_and_skipped_images_are_logged_once(root, caplog):
    save_image(root / "images/c.png")
    save_image(root / "logo.png")
    (root / "notes.md").write_text("a.png is blurred")
    (root / "notes.txt").write_text("c.png is blurred")
    (root / "results.json").write_text('[{"image_id": "c.png", "bbox": [1, 1, 5, 5], "score": 0.9}]')

    skipped = get_skipped_names(read_annotations(root), root)

    assert set(skipped) == {"images/c.png", "logo.png", "notes.md", "notes.txt", "results.json"}
    assert skipped["notes.md"] == skipped["notes.txt"] == "not an image or annotation file"
    [message] = caplog.messages
    assert "Skipped 2 of 4 images" in message


@pytest.mark.parametrize(
    ("stem", "named_box"),
    [("c", VOC_WHEEL), ("a", ("wheel", (5, 5, 40, 25))), ("a", ("door", (5, 5, 25, 25)))],
    ids=["other image", "other box", "other class"],
)
def test_second_format_with_other_annotations_needs_explicit_layout(root, stem, named_box):
    save_image(root / "images/c.png")
    write_voc_annotation(root / "voc" / f"{stem}.xml", [named_box])

    with pytest.raises(InputError, match=rf"ambiguous.*{stem}\.xml.*--data\.layout to coco or voc"):
        read_annotations(root)
    assert f"voc/{stem}.xml" in get_skipped_names(read_annotations(root, "coco"), root)
    assert "annotations.json" in get_skipped_names(read_annotations(root, "voc"), root)


def test_second_format_with_same_annotations_is_skipped(root):
    write_voc_annotation(root / "images/a.xml", [("wheel", (4, 4, 25, 25))])

    annotations = read_annotations(root)

    assert annotations.layout == "coco"
    assert "repeats the coco annotations" in annotations.skipped_files[root / "images/a.xml"]


def test_second_format_that_alone_gives_splits_is_ambiguous(root):
    (root / "ImageSets/Main").mkdir(parents=True)
    for split, stem in (("train", "a"), ("test", "b")):
        write_voc_annotation(root / "Annotations" / f"{stem}.xml", [VOC_WHEEL])
        (root / f"ImageSets/Main/{split}.txt").write_text(stem)

    with pytest.raises(InputError, match="ambiguous"):
        read_annotations(root)


def test_unsupported_format_stops_only_if_it_annotates_a_skipped_image(root):
    save_image(root / "images/c.png")
    (root / "cvat.xml").write_text(CVAT_XML.format("images/a.png"))
    assert "cvat.xml" in get_skipped_names(read_annotations(root), root)

    (root / "cvat.xml").write_text(CVAT_XML.format("images/c.png"), "utf-16")
    with pytest.raises(InputError, match=r"cvat\.xml: annotates images that would be skipped, such as c\.png"):
        read_annotations(root)
    assert "cvat.xml" in get_skipped_names(read_annotations(root, "coco"), root)


def test_annotation_file_that_its_reader_misses_stops_the_run(root, monkeypatch):
    expected = read_annotations(root)
    write_coco(root / "batch2/annotations.json", {"c.png": [WHEEL]})
    monkeypatch.setitem(READERS, "coco", lambda directory, object_class: expected)

    with pytest.raises(InputError, match=r"batch2.annotations\.json: .* would be dropped"):
        read_annotations(root, "coco")


def test_run_directory_and_cache_are_not_classes(color_class_dataset, categorizer_run, tmp_path, monkeypatch, caplog):
    root = shutil.copytree(color_class_dataset / "test", tmp_path / "data")
    expected = read_labels(root)
    run_directory = shutil.copytree(categorizer_run, root / "runs/a")
    (run_directory / "result.json").unlink()
    output_paths = [
        save_image(run_directory / "figures/extra.png"),
        save_image(root / "cache/synthetic-bodies/van/0.jpg"),
        save_image(root / "lightning_logs/version_0/figures/parts.png"),
    ]
    monkeypatch.setenv("PARTWISE_CACHE", str(root / "cache"))

    labels = read_labels(root)

    assert labels == expected
    assert labels.skipped_files.keys() >= set(output_paths)
    assert caplog.messages == []


def test_occluded_images_are_data_only_if_their_level_is_the_root(cli, shape_dataset, tmp_path):
    root = shutil.copytree(shape_dataset, tmp_path / "data")
    assert cli("occlude", "--data.root", root, "--out", root / "occluded", "--data.levels=[1]")[0] == 0

    assert [len(records) for records in read_annotations(root).splits.values()] == [10, 40]
    assert len(read_annotations(root / "occluded/L1").splits["test"]) == 10
    with pytest.raises(InputError, match="written by `partwise occlude`"):
        read_annotations(root / "occluded")


def test_images_of_the_same_name_are_located_next_to_their_annotations(tmp_path):
    for clip in ("clip1", "clip2"):
        save_image(tmp_path / clip / "images/0.png")
    directory = DatasetDirectory(tmp_path)

    for clip in ("clip1", "clip2"):
        paths = directory.locate_images(["0.*"], tmp_path / clip / "labels/0.xml", None)
        assert paths == [tmp_path / clip / "images/0.png"]


def test_lone_unsupported_box_file_is_named(root):
    (root / "annotations.json").unlink()
    (root / "annotations.xml").write_text(CVAT_XML.format("a.png"))

    with pytest.raises(InputError, match=r"annotations\.xml has boxes in another format"):
        read_annotations(root)


@pytest.mark.parametrize("name", ["bird/0.dcm", "cat/download"])
def test_unsupported_image_in_class_directory_stops_unless_it_has_a_twin(tmp_path, name):
    save_image(tmp_path / "cat/a.png")
    save_image(tmp_path / "dog/b.png")
    (tmp_path / "cat/a.CR2").write_bytes(b"raw")
    assert "unsupported format" in get_skipped_names(read_labels(tmp_path), tmp_path)["cat/a.CR2"]

    (tmp_path / name).parent.mkdir(exist_ok=True)
    shutil.copy(tmp_path / "cat/a.png", tmp_path / name)

    with pytest.raises(InputError, match="would be dropped"):
        read_labels(tmp_path)
