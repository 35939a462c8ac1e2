from contextlib import nullcontext

import pytest
import yaml

from experiments.sweeping import running
from tests.experiments.run_files import write_tiny_dataset
from tests.experiments.sweeping.clusters import SimulatedCluster


@pytest.fixture
def create_scheduler(tmp_path):
    """Plans a sweep into tmp_path/out. Its data.root does not exist, and would be a mapping if parsed as YAML."""

    def create(sweep, *arguments):
        sweep_path = tmp_path / "sweep.yaml"
        sweep_path.write_text(yaml.safe_dump(sweep, sort_keys=False))
        return running.plan_sweep(sweep_path, tmp_path / "out", ["--data.root=cars: 1", *arguments])

    return create


@pytest.fixture
def cluster():
    return SimulatedCluster()


@pytest.fixture
def run_sweep(cli, cluster, tmp_path, monkeypatch):
    """Runs `partwise sweep` on `cluster`, from tmp_path/data into tmp_path/out. Later arguments override those."""
    monkeypatch.setattr(running, "start_local_cluster", lambda directory: nullcontext(cluster))
    write_tiny_dataset(tmp_path / "data")

    def run(sweep, *arguments):
        cluster.commands.clear()
        sweep_path = tmp_path / "sweep.yaml"
        sweep_path.write_text(yaml.safe_dump({"gpus": 0} | sweep, sort_keys=False))
        return cli("sweep", sweep_path, f"--data.root={tmp_path / 'data'}", f"--out={tmp_path / 'out'}", *arguments)

    return run
