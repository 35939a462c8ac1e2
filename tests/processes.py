"""Running the command in child processes, under strace or with random kills."""

import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from experiments.cli import main

NUM_KILLS = 20
COMMAND_TIMEOUT_SECONDS = 300
PROCESS_TIMEOUT_SECONDS = 400
LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def run_process(command, **environment_variables):
    """Run `command` to its end, and return the `CompletedProcess` with its captured text."""
    environment = os.environ | environment_variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PROCESS_TIMEOUT_SECONDS)


def run_in_loopback_namespace(command, trace_path, **environment_variables):
    """Run `command` in a network namespace with only loopback, and assert that it tries no other address."""
    has_tools = all(shutil.which(tool) for tool in ("unshare", "strace", "ip"))
    if not has_tools or run_process(["unshare", "-n", "true"]).returncode != 0:
        pytest.skip("needs strace, and permission to create a network namespace")
    namespace_prefix = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced_calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace_prefix = ["strace", "--seccomp-bpf", "-fqq", "-e", traced_calls, "-o", trace_path]

    completed = run_process([*namespace_prefix, *strace_prefix, *command], **environment_variables)

    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace_path.read_text()))
    assert addresses, f"strace recorded no address: {completed.stderr}"
    assert addresses <= LOOPBACK_ADDRESSES, f"the command used {addresses}: {completed.stderr}"
    return completed


def find_processes(environment_marker):
    """Return the command line, by process id, of each process whose environment contains `environment_marker`."""
    command_lines = {}
    for process_directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process may have exited.
            if environment_marker.encode() in (process_directory / "environ").read_bytes():
                command_lines[int(process_directory.name)] = (process_directory / "cmdline").read_text()
    return command_lines


def wait_until(predicate, timeout_seconds=200, poll_interval_seconds=0.1):
    """Poll `predicate` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"predicate still returned {result!r} after timeout_seconds={timeout_seconds}")
        time.sleep(poll_interval_seconds)
    return result


def _run_command(arguments, environment):
    os.environ.update(environment)
    sys.exit(main(arguments))


class ForkedCommand:
    """The command in a child process. It starts at once, because the fork server has already imported everything.

    Args:
        arguments: The command-line arguments.
        output_directory: The feature cache is next to this directory, so that other commands do not share it.
    """

    def __init__(self, arguments, output_directory):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["experiments.commands.train", "datamodules.download", "wandb", __name__])
        environment = os.environ | {"PARTWISE_CACHE": f"{output_directory}-cache"}
        string_arguments = [str(argument) for argument in arguments]
        self.process = context.Process(target=_run_command, args=(string_arguments, environment))
        self.process.start()

    def kill(self):
        self.process.kill()

    def wait(self, timeout=COMMAND_TIMEOUT_SECONDS):
        """Return the exit code, like `Popen.wait`."""
        self.process.join(timeout)
        if self.process.exitcode is None:
            raise subprocess.TimeoutExpired("partwise", timeout)
        return self.process.exitcode


def get_file_signatures(paths):
    """Return a set that changes when one of `paths` is missing or rewritten."""
    return {(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def run_with_random_kills(get_arguments, get_finished_work, root, start_command=ForkedCommand):
    """Run a command once without interruption, then with `NUM_KILLS` kills in total, restarting it after each.

    Args:
        get_arguments: Maps an output directory to the command-line arguments.
        get_finished_work: Maps an output directory to a set, which must never lose an element.
        root: The parent of the output directories.
        start_command: Maps the arguments and the output directory to an object with `Popen`'s `wait` and `kill`.

    Returns:
        The output directories, all finished. The first is that of the uninterrupted run.
    """
    uninterrupted_directory = root / "uninterrupted"
    process = start_command(get_arguments(uninterrupted_directory), uninterrupted_directory)
    start_time = time.monotonic()
    assert process.wait() == 0
    duration_seconds = time.monotonic() - start_time

    rng = random.Random(0)
    output_directories = [uninterrupted_directory]
    kill_count = 0
    while kill_count < NUM_KILLS:
        output_directory = root / str(len(output_directories))
        output_directory.mkdir()
        output_directories.append(output_directory)
        exit_code = None
        previous_work = set()
        while exit_code != 0:
            process = start_command(get_arguments(output_directory), output_directory)
            timeout_seconds = rng.uniform(0, duration_seconds) if kill_count < NUM_KILLS else COMMAND_TIMEOUT_SECONDS
            try:
                exit_code = process.wait(timeout_seconds)
                assert exit_code == 0
            except subprocess.TimeoutExpired:
                process.kill()
                if process.wait() != 0:  # It may have finished just before the signal.
                    kill_count += 1
            finished_work = get_finished_work(output_directory)
            assert previous_work <= finished_work
            previous_work = finished_work
    return output_directories
