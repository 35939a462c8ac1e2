"""The files of a sweep: a manifest, one run directory per trial, and each trial's recipe and log."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Any

from partwise.errors import wrap_read_errors
from partwise.io.files import read_json, write_json, write_text
from partwise.runtime.nfs import refresh_directory

FORMAT_VERSION = 1
MANIFEST_NAME = "sweep.json"
MANIFEST_KEYS = {"format", "name", "table", "trials"}
LOG_TAIL_LINE_COUNT = 30
RESULT_TIMEOUT_SECONDS = 90  # NFS caches a directory's attributes for up to 60 seconds by default.
RESULT_POLL_INTERVAL_SECONDS = 0.5


class TrialStatus(StrEnum):
    """The status of a trial. `FAILED` and `PRUNED` are stored in its `.outcome` file."""

    WAITING = "waiting"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    PRUNED = "pruned"
    SKIPPED = "skipped"
    INTERRUPTED = "interrupted"


class SweepDirectory:
    """Reads and writes the sweep under `root`. The constructor creates nothing."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.manifest_path = self.root / MANIFEST_NAME
        self.trials_directory = self.root / "trials"
        self.dashboard_path = self.root / "dashboard.html"
        self.heartbeat_path = self.trials_directory / ".heartbeat.json"

    def list_started_trials(self) -> list[str]:
        """Return the names of the trials whose recipe has been written."""
        return sorted(path.stem for path in self.trials_directory.glob("*.yaml"))

    def get_run_path(self, trial_name: str) -> Path:
        """Return the path of a trial's run directory."""
        return self.root / "runs" / trial_name

    def get_recipe_path(self, trial_name: str) -> Path:
        return self.trials_directory / f"{trial_name}.yaml"

    def get_log_path(self, trial_name: str) -> Path:
        return self.trials_directory / f"{trial_name}.log"

    def get_lock_path(self, trial_name: str) -> Path:
        return self.trials_directory / f"{trial_name}.lock"

    def _get_status_path(self, trial_name: str) -> Path:
        return self.trials_directory / f"{trial_name}.outcome"

    def append_to_log(self, trial_name: str, message: str) -> None:
        with self.get_log_path(trial_name).open("a", encoding="utf-8") as log_file:
            print(message, file=log_file)

    def read_log_tail(self, trial_name: str) -> str:
        """Return the last lines of a trial's log, or an empty string if the trial has not started."""
        log_path = self.get_log_path(trial_name)
        if not log_path.exists():
            return ""
        lines = log_path.read_text("utf-8", "replace").splitlines()
        return "\n".join(lines[-LOG_TAIL_LINE_COUNT:])

    def read_metrics(self, trial_name: str) -> dict[str, float]:
        """Return the metrics of a finished trial, including `num_parts` and `seconds`."""
        result_path = self.get_run_path(trial_name) / "result.json"
        with wrap_read_errors(result_path, "result"):
            result = read_json(result_path)
            return result["metrics"] | {"num_parts": result["num_parts"], "seconds": result["seconds"]}

    def _has_result(self, trial_name: str) -> bool:
        result_path = self.get_run_path(trial_name) / "result.json"
        if not result_path.exists():
            refresh_directory(result_path.parent.parent)
            refresh_directory(result_path.parent)
        return result_path.exists()

    def wait_for_result(self, trial_name: str) -> None:
        """Wait until the result.json of a trial that succeeded, possibly on another machine, is visible here."""
        deadline = time.monotonic() + RESULT_TIMEOUT_SECONDS
        while not self._has_result(trial_name):
            if time.monotonic() >= deadline:
                self.append_to_log(
                    trial_name,
                    f"The trial exited with code 0, but its result.json did not appear in {RESULT_TIMEOUT_SECONDS} "
                    f"seconds. Every node needs {self.root} on a shared file system.",
                )
                return
            time.sleep(RESULT_POLL_INTERVAL_SECONDS)

    def read_final_status(self, trial_name: str) -> TrialStatus | None:
        """Return `FINISHED`, `FAILED` or `PRUNED`, or None for a trial that has not ended."""
        if self._has_result(trial_name):
            return TrialStatus.FINISHED
        status_path = self._get_status_path(trial_name)
        if not status_path.exists():
            return None
        with wrap_read_errors(status_path, "trial status"):
            return TrialStatus(status_path.read_text("utf-8").strip())

    def write_final_status(self, trial_name: str, status: TrialStatus) -> None:
        write_text(self._get_status_path(trial_name), status)

    def clear_final_status(self, trial_name: str) -> None:
        self._get_status_path(trial_name).unlink(missing_ok=True)

    def read_manifest(self) -> dict[str, Any]:
        with wrap_read_errors(self.manifest_path, "sweep manifest"):
            manifest = dict(read_json(self.manifest_path))
            if not manifest.keys() >= MANIFEST_KEYS:
                raise ValueError("it was not written by `partwise sweep`")
            if manifest["format"] > FORMAT_VERSION:
                raise ValueError(f"it has format {manifest['format']}; upgrade Partwise")
        return manifest

    def write_manifest(
        self, sweep_name: str, table: dict[str, Any], trials: list[dict[str, Any]], retest: dict[str, Any] | None = None
    ) -> None:
        """Write sweep.json.

        Args:
            sweep_name: The dashboard's title.
            table: The dashboard's initial `metric`, `rows`, `columns` and `baseline`.
            trials: The `name`, `factors` and `shared` flag of each trial, and for a test of another's model, `source`.
            retest: If the directory holds the tests of another sweep, the `sweep`'s name and the tests' `overrides`.
        """
        manifest = {"format": FORMAT_VERSION, "name": sweep_name, "table": table, "trials": trials}
        write_json(self.manifest_path, manifest if retest is None else manifest | {"retest": retest})
