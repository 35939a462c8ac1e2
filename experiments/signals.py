"""Ending the command within seconds of SIGINT or SIGTERM, whichever library is running at the time.

The signal raises `Interrupted` in the main thread, so that `finally` blocks run. The process then kills its loader
workers and DDP ranks, and exits with 128 plus the signal number. A watchdog thread does the same after
`SHUTDOWN_TIMEOUT_SECONDS`, since the main thread may be blocked in native code or a library may replace the handler.
Run directories are written atomically, so no state needs to be saved first.

In a Slurm job, SIGUSR1 does the same, and the first task then requeues the job.
"""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from experiments import slurm

SHUTDOWN_TIMEOUT_SECONDS = 5
MAIN_PID_VARIABLE = "PARTWISE_MAIN_PID"

_received_signal: int | None = None
_has_raised = False
_exit_lock = threading.Lock()


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, after which Lightning would exit with code 1."""


def _get_requeue_signals() -> tuple[int, ...]:
    return (signal.SIGUSR1,) if sys.platform != "win32" and slurm.is_in_job() else ()


def _get_stop_signals() -> tuple[int, ...]:
    return (signal.SIGINT, signal.SIGTERM, *_get_requeue_signals())


def is_interrupted() -> bool:
    return _received_signal is not None


def _record_signal(signal_number: int) -> None:
    global _received_signal
    if _received_signal is None:
        _received_signal = signal_number
    # A signal to the process group also ends the loader workers, and other threads would report their loss.
    threading.excepthook = lambda _: None
    sys.unraisablehook = lambda _: None


def _raise_interrupted(signal_number: int, frame: FrameType | None) -> None:
    global _has_raised
    _record_signal(signal_number)
    if _has_raised:
        return
    _has_raised = True
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler raises an error when a worker is killed.
    raise Interrupted


def _forward_to_main_process(signal_number: int, frame: FrameType | None) -> NoReturn:
    """Let rank 0 end this rank. If this one exited first, Lightning would end rank 0 with SIGKILL."""
    _record_signal(signal_number)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(ProcessLookupError):
        os.kill(int(os.environ[MAIN_PID_VARIABLE]), signal_number)
    time.sleep(2 * SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(128 + signal_number)


def _kill_child_processes() -> None:
    """Kill the descendants in this process group. Those in their own group exit when they lose their parent."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if sys.platform == "win32" or os.getpgid(child.pid) == os.getpgrp():
                child.kill()


def _report_stop(signal_number: int) -> None:
    """Say how the run resumes, after requeueing its job if the signal asks for that."""
    should_requeue = signal_number in _get_requeue_signals()
    if not slurm.is_first_task():
        if should_requeue:
            time.sleep(2 * SHUTDOWN_TIMEOUT_SECONDS)  # On this task's exit, Slurm may kill the one that requeues.
        return
    outcome = slurm.requeue_job() if should_requeue else "Run the same command again to resume."
    message = f"Stopped by {signal.Signals(signal_number).name}. {outcome}\n"
    with suppress(OSError):
        os.write(2, message.encode())  # The main thread may hold the lock of sys.stderr.


def _exit_if_interrupted() -> None:
    if _received_signal is None:
        return
    with _exit_lock:
        try:
            _report_stop(_received_signal)
            _kill_child_processes()
        finally:
            os._exit(128 + _received_signal)


def _enforce_shutdown_timeout(wakeup_socket: socket.socket) -> None:
    while not is_interrupted():
        [signal_number] = wakeup_socket.recv(1)
        if signal_number in _get_stop_signals():
            _record_signal(signal_number)
    time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    _exit_if_interrupted()


def _reset_handlers_in_worker() -> None:
    """A forked loader worker is ended by its parent, so it must not react to the terminal's or Slurm's signal."""
    signal.set_wakeup_fd(-1)
    for signal_number in (signal.SIGINT, *_get_requeue_signals()):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_launched_rank() -> bool:
    """Return whether this process is a DDP rank that Lightning launched from the command's main process."""
    is_child = os.environ.get(MAIN_PID_VARIABLE) == str(os.getppid())
    return is_child and os.environ.get("LOCAL_RANK", "0") != "0" and sys.platform != "win32"


def install_signal_handlers() -> None:
    """Handle the stop signals for the rest of this process's life. Call it first, in the main thread."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_reset_handlers_in_worker)
    if _is_launched_rank():
        for signal_number in _get_stop_signals():
            signal.signal(signal_number, _forward_to_main_process)
        return

    os.environ[MAIN_PID_VARIABLE] = str(os.getpid())
    atexit.register(_exit_if_interrupted)  # Registered first, so it runs after the libraries' cleanup.
    receiving_socket, sending_socket = socket.socketpair()
    sending_socket.setblocking(False)
    signal.set_wakeup_fd(sending_socket.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_enforce_shutdown_timeout, args=(receiving_socket,), daemon=True).start()
    for signal_number in _get_stop_signals():
        signal.signal(signal_number, _raise_interrupted)
