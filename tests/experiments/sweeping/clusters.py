"""Substitutes for a Ray cluster, which run or simulate each trial in this process."""

from pathlib import Path

from experiments.cli import main
from experiments.config import load_config
from experiments.sweeping.resources import Resources
from experiments.training.run_directory import RUN_FORMAT, RunDirectory
from experiments.training.splits import SPLITS
from experiments.training.weight_files import compute_weight_hashes
from partwise.io.files import write_json


class InProcessCluster:
    """Runs each trial when it is submitted.

    Attributes:
        commands: The subcommand of each submitted trial, by name.
    """

    def __init__(self):
        self.commands = {}
        self._errors = {}

    def list_nodes(self):
        return [Resources(1, 0)]

    def run_trial(self, arguments):
        assert main(arguments) == 0

    def submit_trial(self, trial_name, arguments, resources):
        self.commands[trial_name] = arguments[0]
        self.run_trial(arguments)
        self._errors[trial_name] = None

    def wait_for_trials(self, timeout_seconds):
        errors, self._errors = self._errors, {}
        return errors


class SimulatedCluster(InProcessCluster):
    """Writes the files of a finished run, with the real checks and data fingerprint, but without a model.

    Attributes:
        interrupted_name: The trial at which the sweep is interrupted, before it has a result.
    """

    interrupted_name = None

    def run_trial(self, arguments):
        is_training = arguments[0] == "train"
        config = load_config(Path(arguments[1] if is_training else arguments[3].removeprefix("--config=")))
        run = RunDirectory(Path(arguments[2].removeprefix("--out=")))
        run.check_config(config)
        fingerprint = config.data.compute_fingerprint(SPLITS if is_training else ("test",), RUN_FORMAT)
        digests = [sample.digest for sample in config.data.train_samples] if is_training else []
        run.write_metadata(config, fingerprint, digests, compute_weight_hashes(config))
        if run.path.name == self.interrupted_name:
            self.interrupted_name = None
            raise KeyboardInterrupt
        metrics = {"test/mAP": 0.5, "test/L0/mAP": 0.5 + config.seed / 100}
        result = {"format": RUN_FORMAT, "metrics": metrics, "num_parts": 3, "seconds": 1, "synthetic": False}
        write_json(run.result_path, result | {"data_fingerprint": fingerprint, "scale": "predicted"})
