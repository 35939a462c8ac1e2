"""Kills, full disks, races and oversized inputs. The tests of downloads and sweeps cover their own kills."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.experiments.run_files import assert_equal_runs, get_train_arguments, load_checkpoint, load_metrics
from tests.helpers import (
    COMMAND,
    ON_CPU,
    PART_SHARING_ARGS,
    REPRESENTATION_ARGS,
    get_model_arguments,
    save_image,
    write_coco,
    write_voc_annotation,
)
from tests.processes import ForkedCommand, get_file_signatures, run_process, run_with_random_kills

# Repeats the command on a tmpfs that grows after each failure, and prints each exit code and last line of stderr.
GROWING_DISK_SCRIPT = """
import contextlib, io, json, pathlib, shutil, subprocess, sys
from experiments.training.tracking import import_wandb
from experiments.cli import main

mount_point = pathlib.Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", mount_point], check=True)
for attempt_index in range(40):
    size_bytes = int(4096 * 1.6**attempt_index)
    subprocess.run(["mount", "-o", f"remount,size={size_bytes}", mount_point], check=True)
    stderr = io.StringIO()
    with contextlib.redirect_stderr(stderr), contextlib.redirect_stdout(io.StringIO()):
        exit_code = main(sys.argv[2:])
    import_wandb().teardown()
    print(json.dumps([exit_code, stderr.getvalue().splitlines()[-1]]))
    if exit_code == 0:
        break
shutil.copytree(mount_point / "run", mount_point.with_name("copy"), symlinks=True)
"""
MEMORY_LIMIT_PREFIX = ["sh", "-c", 'ulimit -d 2000000 && exec "$@"', "sh"]


@pytest.fixture(params=["detector", "categorizer"])
def get_arguments(request, shape_dataset, color_class_dataset):
    """A function from a run directory to the arguments of a short run."""

    def get_detector_arguments(run_directory):
        return get_train_arguments(shape_dataset, run_directory, "--trainer.max_epochs=5")

    def get_categorizer_arguments(run_directory):
        settings = get_model_arguments(PART_SHARING_ARGS | {"rounds": 150})
        return ["train", "categorize", f"--data.root={color_class_dataset}", f"--out={run_directory}", *settings]

    return get_detector_arguments if request.param == "detector" else get_categorizer_arguments


def list_cache_files(run_directory):
    """Return the entries in the cache that `ForkedCommand` derives from `run_directory`."""
    return list(Path(f"{run_directory}-cache").rglob("[!.]*.safetensors"))


def load_cached_feature_maps(run_directory):
    entries = {path.name: safetensors.torch.load_file(path) for path in list_cache_files(run_directory)}
    feature_maps = {name: entry["feature_map"].clone() for name, entry in entries.items() if "feature_map" in entry}
    assert feature_maps
    return feature_maps


def assert_map_close(actual_directory, expected_directory):
    """The tolerance allows for features that differ in their last bit because they were batched differently."""
    expected_map = load_metrics(expected_directory)["test/mAP"]
    assert load_metrics(actual_directory)["test/mAP"] == pytest.approx(expected_map, abs=0.05)


def test_randomly_killed_training_loses_no_epoch_and_equals_uninterrupted_run(get_arguments, tmp_path):
    reference_run = tmp_path / "reference"

    def get_finished_work(run_directory):
        has_checkpoint = (run_directory / "checkpoints" / "last.ckpt").exists()
        epoch_count = load_checkpoint(run_directory)["epoch"] + 1 if has_checkpoint else 0
        return get_file_signatures(run_directory.glob("result.json")) | set(range(epoch_count))

    def start_with_warm_cache(arguments, _run_directory):
        return ForkedCommand(arguments, reference_run)

    assert ForkedCommand(get_arguments(reference_run), reference_run).wait() == 0

    for run_directory in run_with_random_kills(get_arguments, get_finished_work, tmp_path, start_with_warm_cache):
        assert_equal_runs(run_directory, reference_run)
        assert not list(run_directory.rglob(".draft-*"))


def test_randomly_killed_feature_pass_computes_no_entry_twice(color_class_dataset, tmp_path):
    def get_probe_arguments(run_directory):
        settings = get_model_arguments(REPRESENTATION_ARGS | {"penalty": 1})
        return ["train", "linear-probe", f"--data.root={color_class_dataset}", f"--out={run_directory}", *settings]

    def get_finished_work(run_directory):
        return get_file_signatures(list_cache_files(run_directory))

    uninterrupted_run, *killed_runs = run_with_random_kills(get_probe_arguments, get_finished_work, tmp_path)

    expected_feature_maps = load_cached_feature_maps(uninterrupted_run)
    for run_directory in killed_runs:
        torch.testing.assert_close(load_cached_feature_maps(run_directory), expected_feature_maps, atol=2e-3, rtol=0)
        assert_map_close(run_directory, uninterrupted_run)


def test_damaged_cache_files_are_recomputed(get_arguments, tmp_path):
    first_run = tmp_path / "first"
    assert ForkedCommand(get_arguments(first_run), first_run).wait() == 0
    for file_index, path in enumerate(sorted(list_cache_files(first_run))):
        contents = path.read_bytes()
        truncated_contents = contents[: len(contents) // 2]
        bit_flipped_contents = contents[:-9] + bytes(byte ^ 64 for byte in contents[-9:])
        path.write_bytes([b"", truncated_contents, bit_flipped_contents][file_index % 3])

    assert ForkedCommand(get_arguments(tmp_path / "second"), first_run).wait() == 0

    assert_equal_runs(tmp_path / "second", first_run)


def test_second_process_in_a_run_directory_is_rejected_without_harming_the_first(get_arguments, tmp_path):
    reference_run = tmp_path / "reference"
    assert ForkedCommand(get_arguments(reference_run), reference_run).wait() == 0

    concurrent_commands = [ForkedCommand(get_arguments(tmp_path / "contested"), reference_run) for _ in range(2)]

    assert sorted(command.wait() for command in concurrent_commands) == [0, 1]
    assert_equal_runs(tmp_path / "contested", reference_run)


@pytest.mark.parametrize("is_cache_on_disk", [True, False])
def test_full_disk_is_reported_and_the_run_resumes_with_more_space(cli, get_arguments, tmp_path, is_cache_on_disk):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    mount_command = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", mount_point]
    if sys.platform != "linux" or run_process(mount_command).returncode:
        pytest.skip("needs permission to create a mount namespace")
    assert cli(*get_arguments(tmp_path / "uninterrupted"))[0] == 0
    variables = {"PARTWISE_CACHE": str(mount_point / "cache")} if is_cache_on_disk else {"WANDB_MODE": "offline"}
    script_command = [sys.executable, "-c", GROWING_DISK_SCRIPT, mount_point, *get_arguments(mount_point / "run")]

    finished = run_process(["unshare", "-rm", *script_command], **variables)

    assert finished.returncode == 0, finished.stderr
    *failures, (last_exit_code, _) = map(json.loads, finished.stdout.splitlines())
    assert last_exit_code == 0
    assert len(failures) > 3
    assert_map_close(tmp_path / "copy", tmp_path / "uninterrupted")
    for exit_code, message in failures:
        assert exit_code == 1, message
        assert "No space left" in message or "is free" in message
        if is_cache_on_disk:  # W&B does not say which file it was writing.
            assert str(mount_point) in message


def write_oversized_dataset(root, case):
    save_image(root / "a.png")
    object_and_part = [("car", [1, 1, 30, 30]), ("part", [1, 1, 9, 9])]
    if case in ("a.json", "a.xml"):
        with (root / case).open("wb") as file:
            file.truncate(2 * 10**9 + 1)  # A sparse file
    elif case == "pixels":
        write_coco(root / "a.json", {"a.png": [("part", [1, 1, 9, 9])]})
        (root / "a.png").write_bytes(b"P5 16000 16000 255 ")
    elif case == "coco":
        write_coco(root / "a.json", {"a.png": object_and_part * 50_000})
    else:
        write_voc_annotation(root / "a.xml", object_and_part * 20_000)


@pytest.mark.parametrize(
    ("case", "expected_message"),
    [
        ("a.json", "limit of 2,000 MB"),
        ("a.xml", "limit of 2,000 MB"),
        ("pixels", "limit of 250 megapixels"),
        ("coco", "100,000 boxes, more than the limit of 10,000"),
        ("voc", "40,000 boxes, more than the limit of 10,000"),
    ],
)
def test_oversized_input_is_rejected_within_two_gigabytes_of_memory(tmp_path, case, expected_message):
    write_oversized_dataset(tmp_path, case)
    arguments = ["train", "detect", f"--data.root={tmp_path}", f"--out={tmp_path / 'run'}", ON_CPU]
    if case in ("coco", "voc"):
        arguments.append("--data.object_class=car")

    finished = run_process([*MEMORY_LIMIT_PREFIX, *COMMAND, *arguments], OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

    assert (finished.returncode, finished.stderr.count("\n")) == (1, 1), finished.stderr
    assert expected_message in finished.stderr
