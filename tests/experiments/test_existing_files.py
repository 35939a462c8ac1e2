"""A command replaces only what it wrote, and a run notices replaced weights files."""

import shutil

import pytest
import safetensors.torch

from partwise import InputError, saving
from partwise.io.files import list_files, write_json
from tests.experiments.run_files import get_train_arguments, write_tiny_dataset
from tests.helpers import load_json, save_image, write_shape_dataset

SWEEP_TEXT = "recipe: kvc\ngrid:\n  model.num_concepts: [4, 8]\n"


def read_files(directory):
    return {path: path.read_bytes() for path in list_files(directory)}


def perturb_weights(path):
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save({key: tensor + 1 for key, tensor in tensors.items()}))


@pytest.mark.parametrize("has_manifest", [True, False], ids=["current", "version-0.1.0"])
def test_second_occlude_deletes_its_stale_files_and_keeps_the_users(cli, tmp_path, has_manifest):
    level_directory = tmp_path / "out" / "L1"
    options = ["--out", tmp_path / "out", "--data.levels=[1]"]
    cli("occlude", "--data.root", write_shape_dataset(tmp_path / "old", {"train": 9, "test": 3}), *options)
    if not has_manifest:
        (level_directory / ".partwise-occlude").write_bytes(b"")
    stale_path = max((level_directory / "test").iterdir())
    user_names = ["test/00009-mine.png", "masks/mine.png", "annotations/mine.json"]
    user_paths = {shutil.copy(stale_path, level_directory / name) for name in user_names}

    exit_code, _, stderr = cli("occlude", "--data.root", write_tiny_dataset(tmp_path / "data"), *options)

    assert exit_code == 0, stderr
    expected_names = ["annotations/test.json"]
    for image in load_json(level_directory / "annotations" / "test.json")["images"]:
        expected_names += [f"test/{image['file_name']}", image["occluder_mask"]]
    assert set(list_files(level_directory)) == user_paths | {level_directory / name for name in expected_names}


def test_occlude_changes_nothing_if_the_user_edited_an_output(cli, tmp_path):
    arguments = ["occlude", "--data.root", write_tiny_dataset(tmp_path / "data"), "--out", tmp_path / "out"]
    arguments.append("--data.levels=[1,2]")
    cli(*arguments)
    annotation_path = tmp_path / "out" / "L2" / "annotations" / "test.json"
    write_json(annotation_path, load_json(annotation_path) | {"annotations": []})
    expected_files = read_files(tmp_path)

    exit_code, _, stderr = cli(*arguments)

    assert exit_code == 1
    assert str(annotation_path) in stderr
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize("command", ["dashboard", "export"])
@pytest.mark.parametrize("name", ["photo.jpg", "run/model/model.safetensors", "run/result.json", "run/model"])
def test_out_option_does_not_replace_another_file(cli, deepvoting_run, tmp_path, command, name):
    run_directory = shutil.copytree(deepvoting_run, tmp_path / "run")
    save_image(tmp_path / "photo.jpg")
    expected_files = read_files(tmp_path)

    exit_code, _, stderr = cli(command, run_directory, "--out", tmp_path / name)

    assert exit_code == 1
    assert "choose another --out" in stderr
    assert read_files(tmp_path) == expected_files


def test_dashboard_replaces_a_dashboard(cli, deepvoting_run, categorizer_run, tmp_path):
    page_path = tmp_path / "page.html"
    cli("dashboard", deepvoting_run, "--out", page_path)

    assert cli("dashboard", categorizer_run, "--out", page_path)[0] == 0

    assert "PartSharing" in page_path.read_text()


def test_sweep_replaces_only_its_own_export_and_dashboard(cli, shape_dataset, tmp_path):
    sweep_path = tmp_path / "sweep.yaml"
    sweep_path.write_text(SWEEP_TEXT)
    (tmp_path / "dashboard.html").write_text("<title>Mine</title>")
    arguments = ["sweep", sweep_path, "--data.root", shape_dataset, "--out", tmp_path]

    assert [cli(*arguments, "--export", tmp_path / "wandb.yaml")[0] for _ in range(2)] == [0, 0]
    assert "choose another --export" in cli(*arguments, "--export", sweep_path)[2]
    assert "dashboard.html exists" in cli(*arguments)[2]
    assert sweep_path.read_text() == SWEEP_TEXT


def test_save_replaces_a_model_but_not_the_weights_of_another_library(deepvoting_run, backbone_weights_path, tmp_path):
    model = saving.load_model(deepvoting_run)
    for _ in range(2):
        saving.save(model, tmp_path / "ours")
    shutil.copy(backbone_weights_path, tmp_path / "model.safetensors")

    with pytest.raises(InputError, match=r"model\.safetensors exists"):
        saving.save(model, tmp_path)


def test_train_keeps_a_recipe_named_like_the_runs_config(cli, shape_dataset, tmp_path):
    recipe_text = "# My notes\nmodel: {class_path: lightning_modules.DeepVoting}\ndata: PartData\n"
    recipe_path = tmp_path / "config.yaml"
    recipe_path.write_text(recipe_text)

    stderr = cli(*get_train_arguments(shape_dataset, tmp_path, recipe=recipe_path))[2]

    assert "config.yaml is not from a run" in stderr
    assert recipe_path.read_text() == recipe_text


def test_train_rejects_an_output_directory_that_holds_its_images(cli, tmp_path):
    data_root = write_tiny_dataset(tmp_path)

    assert "holds images of data.root" in cli(*get_train_arguments(data_root, data_root / "train"))[2]


def test_run_notices_replaced_weights_files(cli, deepvoting_run, backbone_weights_path, tmp_path):
    weights_path = shutil.copy(backbone_weights_path, tmp_path / "backbone.safetensors")
    source_model = shutil.copytree(deepvoting_run / "model", tmp_path / "source")
    scale_run = shutil.copytree(deepvoting_run, tmp_path / "scale")
    run_directory = tmp_path / "run"
    arguments = get_train_arguments(write_tiny_dataset(tmp_path / "data"), run_directory, "--trainer.max_epochs=1")
    arguments += [f"--model.backbone_weights={weights_path}", f"--model.scale_run={scale_run}"]
    arguments += [f"--init_from={source_model}"]
    exit_code, _, stderr = cli(*arguments)
    assert exit_code == 0, stderr

    def check_replacement(key, path):
        original_contents = path.read_bytes()
        perturb_weights(path)
        exit_code, _, stderr = cli(*arguments)
        path.write_bytes(original_contents)
        assert exit_code == 1
        assert f"the weights in {key}" in stderr

    check_replacement("model.backbone_weights", weights_path)
    check_replacement("model.scale_run", scale_run / "model" / "model.safetensors")
    check_replacement("init_from", source_model / "model.safetensors")
    shutil.rmtree(source_model)
    assert "finished already" in cli(*arguments)[2]
    (run_directory / "result.json").unlink()
    check_replacement("model.backbone_weights", weights_path)


@pytest.mark.parametrize("run_name", ["detect", "categorize"])
def test_stored_run_without_hashes_notices_a_replaced_backbone(cli, stored_archive, tmp_path, run_name):
    run_directory = shutil.copytree(stored_archive / run_name, tmp_path / "run")
    weights_path = shutil.copy(stored_archive / "backbone.safetensors", tmp_path / "backbone.safetensors")
    config_path = run_directory / "config.yaml"
    config_path.write_text(config_path.read_text().replace(f"{stored_archive}/backbone", f"{tmp_path}/backbone"))
    arguments = ["train", config_path, "--out", run_directory]
    assert "finished already" in cli(*arguments)[2]

    perturb_weights(weights_path)

    assert "the weights in model.backbone_weights" in cli(*arguments)[2]
