import pytest

from partwise import InputError
from tests.datamodules.label_helpers import create_files, read_rows

SPLITS = ("train", "train", "train", "train", "val", "val")


def write_lists(root, line_template, directory_names=("day1", "day1", "day2", "day2", "day1", "day2"), first_index=0):
    """Write train.txt and val.txt for six images of alternating classes, and return the images' relative paths."""
    stems = [f"{name}/shot {index}" for index, name in enumerate(directory_names)]
    create_files(root, *(f"{stem}.jpg" for stem in stems))
    for split in set(SPLITS):
        lines = [
            line_template.format(stem=stem, index=first_index + index % 2, name=("cat", "dog")[index % 2])
            for index, stem in enumerate(stems)
            if SPLITS[index] == split
        ]
        (root / f"{split}.txt").write_text("\n".join(lines))
    return [f"{stem}.jpg" for stem in stems]


def create_expected_rows(paths, class_names):
    return {path: (SPLITS[index], class_names[index % 2]) for index, path in enumerate(paths)}


@pytest.mark.parametrize(
    "line_template",
    [
        "{stem}.jpg {index}",
        "{stem}.jpg\t{index}\r",
        "{stem}.jpg,{index}",
        '"C:\\data/{stem}.JPG"  {index}.0 ',
        "{stem} {index}",
        "{index} {stem}.jpg",
    ],
)
def test_list_reader_takes_classes_from_indices(tmp_path, line_template):
    paths = write_lists(tmp_path, line_template)

    assert read_rows(tmp_path) == create_expected_rows(paths, "01")


@pytest.mark.parametrize(
    ("file_name", "text", "first_index"),
    [
        ("classes.txt", "cat\nhot dog\n", 0),
        ("labels.txt", "\ufeffcat\r\nhot dog\r\n\r\n", 1),
        ("label_list.txt", "1 hot dog\n0 cat\n", 0),
        ("pets.names", "cat: 1\nhot dog: 2\n", 1),
    ],
)
def test_list_reader_takes_class_names_from_names_file(tmp_path, file_name, text, first_index):
    paths = write_lists(tmp_path, "{stem}.jpg {index}", first_index=first_index)
    (tmp_path / file_name).write_text(text, "utf-8")

    assert read_rows(tmp_path) == create_expected_rows(paths, ("cat", "hot dog"))


def test_list_reader_takes_class_names_from_lines(tmp_path):
    paths = write_lists(tmp_path, "{stem}.jpg big {name}")
    (tmp_path / "val.txt").write_text("# Exported today\nimage label\n" + (tmp_path / "val.txt").read_text())

    assert read_rows(tmp_path) == create_expected_rows(paths, ("big cat", "big dog"))


def test_list_reader_names_indices_after_training_directories(tmp_path):
    paths = write_lists(tmp_path, "{stem}.jpg {index}", ("dog", "cat", "dog", "cat", "val", "val"))
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    (tmp_path / "trainval.txt").write_text(
        (tmp_path / "train.txt").read_text() + "\n" + (tmp_path / "val.txt").read_text()
    )

    assert read_rows(tmp_path) == create_expected_rows(paths, ("dog", "cat"))


def test_list_reader_reads_one_list_without_split(tmp_path):
    create_files(tmp_path, "a/0.jpg", "a/1.jpg", "b/2.jpg")
    (tmp_path / "labels.txt").write_text("a/0.jpg 0\na/1.jpg 1\nb/2.jpg 0\n")

    assert read_rows(tmp_path) == {"a/0.jpg": ("all", "0"), "a/1.jpg": ("all", "1"), "b/2.jpg": ("all", "0")}


def test_list_of_metadata_does_not_replace_class_directories(tmp_path):
    create_files(tmp_path, "cat/0.jpg", "cat/1.jpg", "dog/2.jpg")
    credits_path = tmp_path / "credits.txt"
    credits_path.write_text("cat/0.jpg Ann\ncat/1.jpg Bo\ndog/2.jpg Ann\n")
    assert set(read_rows(tmp_path).values()) == {("all", "cat"), ("all", "dog")}

    credits_path.rename(tmp_path / "owners.txt")
    with pytest.raises(InputError, match="could be its values, such as 'Ann', or the images' directories"):
        read_rows(tmp_path)


def test_list_reader_combines_tiny_imagenet_list_with_class_directories(tmp_path):
    expected = {
        f"train/{name}/images/{name}_{index}.JPEG": ("train", name) for name in ("n01", "n02") for index in (0, 1)
    }
    expected["val/images/val_0.JPEG"] = ("val", "n02")
    create_files(tmp_path, *expected, "test/images/test_0.JPEG", "test/images/test_1.JPEG")
    (tmp_path / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t3\t63\t60\n")
    (tmp_path / "train/n01/n01_boxes.txt").write_text("n01_0.JPEG\t0\t3\t63\t60\nn01_1.JPEG\t0\t3\t63\t60\n")
    (tmp_path / "wnids.txt").write_text("n01\nn02\n")

    assert read_rows(tmp_path) == expected


def test_list_reader_trains_on_images_that_a_lone_test_list_omits(tmp_path):
    create_files(tmp_path, "cat/0.jpg", "cat/1.jpg", "dog/2.jpg")
    (tmp_path / "test.txt").write_text("cat/1.jpg\n")
    (tmp_path / "training notes.txt").write_bytes("Café\nsee cat/0.jpg\n".encode("cp1252"))

    expected = {"cat/0.jpg": ("train", "cat"), "cat/1.jpg": ("test", "cat"), "dog/2.jpg": ("train", "dog")}
    assert read_rows(tmp_path) == expected


@pytest.mark.parametrize("line_template", ["test/{}.jpg", "test/{}.jpg -1"])
def test_list_reader_skips_unlabeled_test_list(tmp_path, line_template):
    paths = write_lists(tmp_path, "{stem}.jpg {index}")
    create_files(tmp_path, "test/0.jpg", "test/1.jpg")
    (tmp_path / "test.txt").write_text("\n".join(map(line_template.format, range(2))))

    assert read_rows(tmp_path) == create_expected_rows(paths, "01")


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("classes.txt", "cat\n", "classes.txt: has 1 class names, and none for the class index"),
        ("classes.txt", "crane\nCrane\n", "indices 0 and 1 are both 'Crane'"),
        ("val.txt", "day1/shot 4.jpg 0\nday2/shot 5.jpg\n", "'day2/shot 5.jpg' has no class"),
        ("val.txt", "day1/shot 4.jpg 3 1 2\n", "followed by several values"),
        ("val.txt", "day1/shot 0.jpg 1\n", r"train.txt labels .*shot 0.jpg as \['0'\], and .*val.txt as \['1'\]"),
        ("train2.txt", "day1/shot 4.jpg 0\n", "both list the train split"),
        ("test.txt", "".join(f"test/{index}.jpg 0\n" for index in range(5)), "placeholder"),
    ],
)
def test_list_reader_rejects_inconsistent_files(tmp_path, file_name, text, message):
    write_lists(tmp_path, "{stem}.jpg {index}")
    create_files(tmp_path, *(f"test/{index}.jpg" for index in range(5)))
    (tmp_path / file_name).write_text(text)

    with pytest.raises(InputError, match=message):
        read_rows(tmp_path)
