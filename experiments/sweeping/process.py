"""Child processes that never outlive their parent."""

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from experiments.sweeping import watchdog
from partwise.errors import InputError

LOOPBACK_HOST = "127.0.0.1"
AUTH_KEY_VARIABLE = "PARTWISE_AUTH_KEY"
ACCEPT_TIMEOUT_SECONDS = 0.5
# From these, Lightning would take a trial for one rank of the job in which the sweep or Ray was started.
LAUNCHER_VARIABLE_PREFIXES = ("SLURM_", "TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_", "JSM_NAMESPACE_")
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")  # Trials that run at the same time cannot share a port.


@contextmanager
def start_process_group(
    command: Sequence[str], log_path: Path, environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command`. It is killed with its descendants when the block exits or this process dies.

    Args:
        command: The program's absolute path, followed by its arguments.
        log_path: The file to which stdout and stderr are appended.
        environment: All environment variables of the program.
    """
    # The watchdog starts faster without site packages, but needs psutil where there are no process groups.
    interpreter_options = ["-I", "-S"] if hasattr(os, "killpg") else ["-P"]
    with (
        log_path.open("ab") as log_file,
        subprocess.Popen(
            [sys.executable, *interpreter_options, watchdog.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env={**environment, "PYTHONIOENCODING": "utf-8"},  # On Windows, the log would be in a legacy code page.
            start_new_session=True,  # Windows ignores it.
        ) as process,
    ):
        yield process


def _accept_connection(server: socket.socket, process: subprocess.Popen[bytes], auth_key: bytes) -> Connection | None:
    """Return the first connection that knows `auth_key`, or None if `process` exits first.

    multiprocessing's `Listener` has no timeout, so it would wait forever for a process that has failed.
    """
    server.settimeout(ACCEPT_TIMEOUT_SECONDS)
    while process.poll() is None:
        with suppress(TimeoutError, AuthenticationError, ConnectionError, EOFError):
            client_socket, _ = server.accept()
            client_socket.setblocking(True)
            connection = Connection(client_socket.detach())
            deliver_challenge(connection, auth_key)
            answer_challenge(connection, auth_key)
            return connection
    return None


@contextmanager
def start_connected_process(
    command: Sequence[str], log_path: Path, environment: Mapping[str, str]
) -> Iterator[Connection]:
    """Start `command` like `start_process_group`, and yield the connection that it opens to this process.

    The program gets a port on `LOOPBACK_HOST` as its last argument, and the key in `AUTH_KEY_VARIABLE`. An inherited
    socket would be simpler, but Windows has no `pass_fds`.
    """
    auth_key = secrets.token_hex()
    with socket.create_server((LOOPBACK_HOST, 0)) as server:
        _, port = server.getsockname()
        environment = {**environment, AUTH_KEY_VARIABLE: auth_key}
        with start_process_group([*command, str(port)], log_path, environment) as process:
            connection = _accept_connection(server, process, auth_key.encode())
            server.close()
            if connection is None:
                raise InputError(f"a child process exited with code {process.returncode} at start; see {log_path}")
            with connection:
                yield connection


def remove_launcher_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without what `srun`, `mpirun` or `torchrun` tell a process about its rank."""
    return {
        name: value
        for name, value in environment.items()
        if name not in RANK_VARIABLES + RENDEZVOUS_VARIABLES and not name.startswith(LAUNCHER_VARIABLE_PREFIXES)
    }


def run_partwise_command(arguments: Sequence[str], log_path: Path, environment: Mapping[str, str]) -> int:
    """Run `partwise` with `arguments` in a child process that is a job of its own, and return its exit code."""
    environment = remove_launcher_variables(environment)
    with start_process_group([sys.executable, "-m", "experiments", *arguments], log_path, environment) as process:
        return process.wait()
