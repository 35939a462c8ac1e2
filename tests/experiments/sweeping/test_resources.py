import pytest

from experiments.sweeping.resources import Resources, compute_trial_resources, count_trial_slots
from experiments.sweeping.spec import Sweep
from partwise import InputError

CPU_NODE = Resources(num_cpus=4, num_gpus=0)
GPU_NODE = Resources(num_cpus=32, num_gpus=4)
NODES = [CPU_NODE, GPU_NODE]


@pytest.mark.parametrize(("gpus", "expected"), [(None, (8, 1)), (0.25, (2, 0.25)), (2, (16, 2)), (0, (4, 0))])
def test_trial_resources_include_cores_in_proportion_to_gpus(gpus, expected):
    assert compute_trial_resources(Sweep(gpus=gpus), 1, NODES) == expected


def test_trial_resources_default_to_device_count_if_there_are_gpus():
    assert compute_trial_resources(Sweep(), 2, NODES) == (16, 2)
    assert compute_trial_resources(Sweep(), 1, [CPU_NODE]) == (1, 0)


@pytest.mark.parametrize("sweep", [Sweep(gpus=5), Sweep(cpus=33)])
def test_trial_resources_cannot_exceed_largest_node(sweep):
    with pytest.raises(InputError, match="no node has more than"):
        compute_trial_resources(sweep, 1, NODES)


@pytest.mark.parametrize(
    ("num_cpus", "num_gpus", "expected"), [(2, 0, 18), (2, 0.25, 16), (4, 0.25, 8), (1, 0.4, 8), (1, 1, 4), (1, 3, 1)]
)
def test_trial_slots_are_limited_by_cores_and_whole_gpus(num_cpus, num_gpus, expected):
    assert count_trial_slots(Resources(num_cpus, num_gpus), NODES) == expected


def test_sweep_command_rejects_too_many_gpus_before_starting_ray(cli, tmp_path):
    arguments = ["--data.root=x", "--out", tmp_path, "--sweep.gpus=64", "--sweep.seeds=[0]"]

    exit_code, _, stderr = cli("sweep", "scale", *arguments)

    assert exit_code == 1
    assert "requests 64 GPUs" in stderr
    assert not (tmp_path / "runs").exists()
