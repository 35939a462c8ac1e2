import pytest

from datamodules import CategoryData
from datamodules.readers import read_labels
from partwise import InputError
from tests.datamodules.label_helpers import create_files, read_rows
from tests.helpers import save_image

IMAGE_PATHS = ("images/001.jpg", "images/002.jpg", "images/003.jpg")


def write_table(root, text, image_paths=IMAGE_PATHS, file_name="labels.csv"):
    create_files(root, *image_paths)
    (root / file_name).write_text(text, "utf-8", newline="")
    return root


def create_unsplit_rows(*label_lists):
    return {path: ("all", *labels) for path, labels in zip(IMAGE_PATHS, label_lists, strict=True)}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("file_name,label\n001.jpg,NA\n002.jpg,big dog\n003.jpg,NA\n", id="plain"),
        pytest.param("001.jpg,NA\n002.jpg,big dog\n003.jpg,NA", id="no-header"),
        pytest.param("\ufeffBild;Tier\r\n001.jpg;NA\r\n002.jpg;big dog\r\n003.jpg;NA\r\n", id="semicolons"),
        pytest.param("sep=|\nid|label\n001|NA\n002|big dog\n003|NA\n", id="declared-delimiter"),
        pytest.param("id\tlabel\r1\tNA\r2.0\tbig dog\r3\tNA\r", id="ids-without-zeros"),
        pytest.param(",id,label\n1,3,NA\n2,1,NA\n3,2,big dog\n", id="pandas-index"),
        pytest.param(",label\n001.jpg,NA\n002.jpg,big dog\n003.jpg,NA\n", id="pandas-index-of-names"),
        pytest.param(
            "Pets, 2024;;;\nBy;Ann;;\n;;;\n;Label;File;\n"
            ";NA;001.jpg;\n;;;\n;big dog;002.jpg;\n;NA;003.jpg;\n;3;Total;\n",
            id="title-and-total",
        ),
        pytest.param(
            'path , label\n"D:\\x\\images\\001.JPG" , NA \n images/002.jpg, "big dog"\n./images/003.jpg,na\n',
            id="padded",
        ),
        pytest.param(
            "file,label\n001.jpg,NA\nfile,label\n002.jpg,big dog\n003.jpg,NA\n001.jpg,NA\n", id="concatenated"
        ),
        pytest.param(
            "file,class_id,class_name,site\n001.jpg,0,NA,a\n002.jpg,1,big dog,a\n003.jpg,0,NA,b\n", id="index-and-name"
        ),
        pytest.param('file,width,pet,notes\n001.jpg,4,NA,"a,\nb"\n002.jpg,4,big dog,\n003.jpg,5,NA,\n', id="metadata"),
        pytest.param(
            "annotation_id,annotator,choice,id,image,lead_time\n1,1,NA,1,/data/upload/4/0a1b2c3d-001.jpg,2.5\n"
            "2,1,big dog,2,/data/local-files/?d=images%5C002.jpg,1.5\n3,1,NA,3,https://example.com/003.jpg?key=1,2.0\n",
            id="label-studio",
        ),
    ],
)
def test_table_reader_reads_one_label_column(tmp_path, text):
    assert read_rows(write_table(tmp_path, text)) == create_unsplit_rows(["NA"], ["big dog"], ["NA"])


@pytest.mark.parametrize(
    "text",
    [
        "filename, bus, train\n001.jpg, 1, 1\n002.jpg, 1, 0\n003.jpg, 0, 1\n",
        "filename;bus;train;notes\n001.jpg;TRUE;true;\n002.jpg;TRUE;FALSE;blurred\n003.jpg;FALSE;TRUE;\n",
        "id;bus;train\n1;1,0;1.0\n2;1,00;0,0\n3;0;1\n",
        "id,bus,train,notes\n1,x,X,\n2,x,,\n3,,x,\n",
        "id,bus,train\n1,1,1\n2,1,-1\n3,-1,1\n",
        "file,label\n001.jpg,bus\n002.jpg,bus\n003.jpg,train\n001.jpg,train\n",
        "file,tags\n001.jpg,bus train\n002.jpg,bus\n003.jpg,train\n",
        "file,label\n001.jpg,train|bus\n002.jpg,bus\n003.jpg,train\n",
        'file,label\n001.jpg,"bus, train"\n002.jpg,bus\n003.jpg,train\n',
        "file,label\n001.jpg,\"['bus', 'train']\"\n002.jpg,['bus']\n003.jpg,['train']\n",
        'image,choice\n001.jpg,"{""choices"": [""bus"", ""train""]}"\n002.jpg,bus\n003.jpg,train\n',
    ],
)
def test_table_reader_reads_several_labels_for_an_image(tmp_path, text):
    assert read_rows(write_table(tmp_path, text)) == create_unsplit_rows(["bus", "train"], ["bus"], ["train"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["dog", "hot dog", "dog"], ["dog", "hot dog", "dog"]),
        (['"tench, Tinca"', "red car", "red bus"], ["tench, Tinca", "red car", "red bus"]),
        (["1.0", "0", "1.200e+01"], ["1", "0", "12"]),
    ],
)
def test_table_reader_keeps_each_name_whole(tmp_path, cells, expected):
    text = "id,label\n" + "".join(f"{index},{cell}\n" for index, cell in enumerate(cells, 1))

    assert read_rows(write_table(tmp_path, text)) == create_unsplit_rows(*([name] for name in expected))


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n001.jpg,cat\n002.jpg,dog\n003.jpg,\n",
        "file,label\n001.jpg,cat\n002.jpg,dog\n",
        "file,cat,dog\n001.jpg,1,0\n002.jpg,0,1\n003.jpg,,\n",
        "filename, Unlabeled, cat, dog\n001.jpg, 0, 1, 0\n002.jpg, 0, 0, 1\n003.jpg, 1, 0, 0\n",
    ],
)
def test_table_reader_skips_unlabeled_image(tmp_path, text):
    write_table(tmp_path, text)

    assert read_rows(tmp_path) == {IMAGE_PATHS[0]: ("all", "cat"), IMAGE_PATHS[1]: ("all", "dog")}
    assert list(read_labels(str(tmp_path)).skipped_files) == [tmp_path / IMAGE_PATHS[2]]


def test_table_reader_takes_na_among_class_indices_as_missing(tmp_path):
    write_table(tmp_path, "id,label\n,-\n1,0\n2,1\n3,NA\n")

    assert read_rows(tmp_path) == {IMAGE_PATHS[0]: ("all", "0"), IMAGE_PATHS[1]: ("all", "1")}


@pytest.mark.parametrize(
    "text_by_file_name",
    [
        {"data.csv": "file,pet,split\n001.jpg,cat,Training\n002.jpg,dog,train\n003.jpg,cat,valid\n"},
        {"data.csv": "file,pet,data set\n001.jpg,cat,train\n002.jpg,dog,train\n003.jpg,cat,val\n"},
        {"data.csv": "file,pet,is_valid\n001.jpg,cat,False\n002.jpg,dog,False\n003.jpg,cat,True\n"},
        {"train.csv": "id,pet\n001,cat\n002,dog\n", "validation.tsv": "id\tpet\n003\tcat\n"},
        {
            "labels.csv": "id,pet\n001,cat\n002,dog\n003,cat\n",
            "train.txt": "001.jpg\n002.jpg\n",
            "val.txt": "003.jpg\n",
        },
        {"labels.csv": "id,pet\n001,cat\n002,dog\n003,cat\n", "val.csv": "id\n003\n"},
        {"train.csv": "id,label\n001,0\n002,1\n", "val.csv": "id,label\n003,0\n", "classes.txt": "cat\ndog\n"},
        {
            "train.csv": "id,label\n001,1\n002,2\n",
            "val.csv": "id,label\n003,1\n",
            "classes.csv": "id,name\n1,cat\n2,dog\n",
            "history.csv": "epoch,phase\n1,warmup\n2,decay\n3,decay\n",
        },
    ],
)
def test_table_reader_follows_splits(tmp_path, text_by_file_name):
    for file_name, text in text_by_file_name.items():
        write_table(tmp_path, text, file_name=file_name)

    assert read_rows(tmp_path) == dict(
        zip(IMAGE_PATHS, [("train", "cat"), ("train", "dog"), ("val", "cat")], strict=True)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,label\n0.jpg,cat\n1.jpg,dog\n", {"train/0.jpg": ("train", "cat"), "test/1.jpg": ("test", "dog")}),
        ("file,label\n0.jpg,cat\n0.jpg,dog\n", {"cat/0.jpg": ("all", "cat"), "dog/0.jpg": ("all", "dog")}),
        ("site,id,label\na,0,cat\nb,0,dog\n", {"a/0.jpg": ("all", "cat"), "b/0.jpg": ("all", "dog")}),
        (
            "id,label,split\n0,cat,train\n0,dog,test\n",
            {"train/0.jpg": ("train", "cat"), "test/0.jpg": ("test", "dog")},
        ),
    ],
)
def test_table_reader_finds_file_names_in_several_directories(tmp_path, text, expected):
    assert read_rows(write_table(tmp_path, text, expected)) == expected


def test_table_reader_uses_one_label_column_for_all_splits(tmp_path):
    for split, row_count in {"train": 20, "test": 10}.items():
        lines = [f"{index}.jpg,pet{index % 10},Pets" for index in range(row_count)]
        image_paths = [f"{index}.jpg" for index in range(row_count)]
        write_table(tmp_path / split, "\n".join(["file,pet,project", *lines]), image_paths)

    assert read_rows(tmp_path)["test/9.jpg"] == ("test", "pet9")


def test_sample_submission_beside_class_directories_is_skipped(tmp_path):
    image_paths = ["train/cat/a.jpg", "train/dog/b.jpg", "test/1.jpg", "test/2.jpg"]
    write_table(tmp_path, "id,label\n1.jpg,cat\n2.jpg,cat\n", image_paths, "sample_submission.csv")

    assert read_rows(tmp_path) == {"train/cat/a.jpg": ("train", "cat"), "train/dog/b.jpg": ("train", "dog")}


def test_table_reader_follows_named_splits(tmp_path):
    for index, file_name in enumerate(("lab.csv", "field.csv", "train.csv"), 1):
        write_table(tmp_path, f"file,label\n00{index}.jpg,cat\n", file_name=file_name)

    rows = read_rows(tmp_path, splits={"train": "lab.csv", "test": "field.csv"})

    assert rows == {IMAGE_PATHS[0]: ("train", "cat"), IMAGE_PATHS[1]: ("test", "cat")}


def test_table_reader_skips_kaggle_test_images_and_sample_submission(tmp_path):
    create_files(tmp_path, "train_images/0.png", "train_images/1.png", "test_images/0.png", "test_images/1.png")
    (tmp_path / "train.csv").write_text("id_code,diagnosis\n0,1\n1,0\n")
    (tmp_path / "test.csv").write_text("id_code\n0\n1\n")
    (tmp_path / "sample_submission.csv").write_text("id_code,diagnosis\n0,0\n1,0\n")

    assert read_rows(tmp_path) == {"train_images/0.png": ("train", "1"), "train_images/1.png": ("train", "0")}


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("_classes.csv", "filename, cat, dog\n0.jpg, {0}, {1}\n1.jpg, {1}, {0}\n"),
        ("metadata.csv", "file_name,text,label\n0.jpg,A pet,{2}\n1.jpg,Another,{3}\n"),
        ("metadata.jsonl", '{{"file_name": "0.jpg", "label": "{2}"}}\n{{"file_name": "1.jpg", "label": ["{3}"]}}\n'),
    ],
)
def test_table_reader_reads_a_table_in_each_split_directory(tmp_path, file_name, text):
    write_table(tmp_path / "train", text.format(1, 0, "cat", "dog"), ["0.jpg", "1.jpg"], file_name)
    write_table(tmp_path / "test", text.format(0, 1, "dog", "cat"), ["0.jpg", "1.jpg"], file_name)

    assert read_rows(tmp_path) == {
        "train/0.jpg": ("train", "cat"),
        "train/1.jpg": ("train", "dog"),
        "test/0.jpg": ("test", "dog"),
        "test/1.jpg": ("test", "cat"),
    }


@pytest.mark.parametrize(
    ("text", "expected_rows"),
    [
        ("file,label\n0.jpg,old\n1.jpg,new\n2.jpg,old\n", [("all", "old"), ("all", "new"), ("all", "old")]),
        (
            "file,pet,site\n0.jpg,bus,a\n1.jpg,train,a\n2.jpg,train,b\n",
            [("all", "bus"), ("all", "train"), ("all", "train")],
        ),
        (
            "file,width,author\n0.jpg,4,Ann\n1.jpg,4,Ann\n2.jpg,5,Bo\n",
            [("all", "bus"), ("all", "train"), ("all", "train")],
        ),
        (
            "file,split\n0.jpg,train\n1.jpg,train\n2.jpg,test\n",
            [("train", "bus"), ("train", "train"), ("test", "train")],
        ),
    ],
)
def test_table_beside_class_directories_is_applied(tmp_path, text, expected_rows):
    image_paths = ["bus/0.jpg", "train/1.jpg", "train/2.jpg"]

    rows = read_rows(write_table(tmp_path, text, image_paths, "metadata.csv"))

    assert rows == dict(zip(image_paths, expected_rows, strict=True))


@pytest.mark.parametrize(
    ("text", "file_name"),
    [("file,label\na.jpg,cat\nb.jpg,dog\n", "train.csv"), ("file,label\nc.jpg,cat\n", "test.csv")],
)
def test_table_of_one_split_combines_with_class_directories_of_another(tmp_path, text, file_name):
    is_train_table = file_name == "train.csv"
    image_paths = (
        ["train/a.jpg", "train/b.jpg", "test/cat/c.jpg"]
        if is_train_table
        else ["train/cat/a.jpg", "train/dog/b.jpg", "test/c.jpg"]
    )

    rows = read_rows(write_table(tmp_path, text, image_paths, file_name))

    assert [rows[path] for path in image_paths] == [("train", "cat"), ("train", "dog"), ("test", "cat")]


@pytest.mark.parametrize(
    ("text", "file_name", "message"),
    [
        ("file,label\n0.jpg,cat\n2.jpg,dog\n", "labels.csv", "omits 2 images in what could be class directories"),
        (
            "file,quality\n0.jpg,good\n2.jpg,bad\n",
            "labels.csv",
            "column 'quality', or be the directories such as 'cat'",
        ),
        ("", "labels.xlsx", "labels.xlsx: workbooks are not read; save it as 'CSV UTF-8'"),
    ],
)
def test_table_that_competes_with_class_directories_is_rejected(tmp_path, text, file_name, message):
    write_table(tmp_path, text, ["cat/0.jpg", "cat/1.jpg", "dog/2.jpg", "dog/3.jpg"], file_name)

    with pytest.raises(InputError, match=message):
        read_rows(tmp_path)
    assert len(read_rows(tmp_path, layout="folders")) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,pet,site\n001.jpg,cat,a\n002.jpg,dog,a\n", "column 'pet' or 'site'.*--data.label_column"),
        ("file,label,category\n001.jpg,cat,a\n002.jpg,dog,a\n", "column 'label' or 'category'"),
        ("file,a,b,c\n001.jpg,1,0,0\n002.jpg,0,1,?\n", r"line 3 has '\?' in the column 'c'"),
        ("file,tag,collar,leash\n001.jpg,1,0,0\n002.jpg,0,1,1\n", "'tag', or in all the columns of 0 and 1"),
        ("file,a,b\n001.jpg,1,0\n002.jpg,-1,1\n", "both 0 and -1"),
        ("file,label,split\n001.jpg,cat,train\n002.jpg,dog,2\n", "line 3 has '2' in the column 'split'"),
        ("file,label\n001.jpg,0.25\n002.jpg,0.75\n", "line 2 has '0.25' in the column 'label'"),
        ("file,label\n001.jpg,cat\n002.jpg,#N/A\n", "line 3 has '#N/A'"),
        ("file,label\n001.jpg,cat\n002.jpg,cat,dog\n", "line 3 has a cell after the column 'label'"),
        ('file,label,notes\n001.jpg,cat,"old\n002.jpg,dog,\n', "line 2 opens a quote"),
        ("file,label\n001.jpg,cat\n,dog\n002.jpg,dog\n", "line 3 names no image"),
        ("Nr,Tier\n009,cat\n001,cat\n002,dog\n", r"009\.\*: the image is missing"),
        ("file,label\n001.jpg,\n002.jpg,\n", r"no classes in its columns \(file, label\)"),
        ("file,text\n001.jpg,cat\n002.jpg,dog\n", r"no classes in its columns \(file, text\)"),
        ("id,label\n009,cat\n001,cat\n002,dog\n", r"009\.\*: the image is missing"),
        ("id,label\n001,cat\n002,dog\n009,cat\n", r"009\.\*: the image is missing"),
        ("file,label\nx.jpg,cat\ny.jpg,dog\n", r"x\.jpg: the image is missing"),
        ("image,annotator,choice\n001.jpg,1,cat\n001.jpg,2,dog\n", "line 3 labels 001.jpg as .*keep one annotation"),
    ],
)
def test_table_reader_rejects_ambiguous_or_damaged_table(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_table(tmp_path, text))


def test_table_reader_rejects_other_encodings_with_remedy(tmp_path):
    create_files(tmp_path, *IMAGE_PATHS)
    (tmp_path / "labels.csv").write_text("file,label\n001.jpg,café\n", "cp1252")

    with pytest.raises(InputError, match="save it as 'CSV UTF-8'"):
        read_rows(tmp_path)


def test_label_column_without_table_is_rejected(tmp_path):
    with pytest.raises(InputError, match="has no CSV or TSV file"):
        read_rows(create_files(tmp_path, *IMAGE_PATHS), label_column="pet")


def test_category_data_reads_the_selected_label_columns(tmp_path):
    lines = ["file,Pet Type,site,old,wet"]
    for index in range(10):
        save_image(tmp_path / f"{index}.png", index)
        lines.append(f"{index}.png,{('cat', 'dog')[index % 2]},{'ab'[index // 5]},{index % 2},{index // 5}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))

    assert CategoryData(tmp_path, label_column="pet_type").categories == ["cat", "dog"]
    assert CategoryData(tmp_path, label_column=["old", "wet"]).categories == ["old", "wet"]
    with pytest.raises(InputError, match=r"label_column is 'sight'.*Did you mean 'site'"):
        CategoryData(tmp_path, label_column="sight").read()
