"""Usage: python watchdog.py PROGRAM [ARGUMENT...]

Runs the program, and kills it with its descendants once stdin is closed. The caller starts it in a new session and
holds the other end of stdin, which the kernel closes even if the caller receives SIGKILL.
"""

import os
import signal
import sys


def kill_process_group_at_end_of_input() -> None:
    sys.stdin.buffer.read()
    os.killpg(0, signal.SIGKILL)


def run_in_process_group(command: list[str]) -> None:
    """Replace this process with `command`. The process group includes descendants whose parent has exited."""
    # The watchdog is the forked process, so that the caller sees the program's own process id and exit code.
    if os.fork() == 0:
        kill_process_group_at_end_of_input()
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    os.execv(command[0], command)


def run_as_child(command: list[str]) -> None:
    """Run `command` and exit with its code, on a system without `fork` and process groups, such as Windows."""
    import subprocess
    import threading
    from contextlib import suppress

    import psutil

    kill_lock = threading.Lock()  # The program's exit must not end this process while other descendants are alive.

    def kill_descendants_at_end_of_input() -> None:
        sys.stdin.buffer.read()
        with kill_lock:
            for descendant in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()

    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    threading.Thread(target=kill_descendants_at_end_of_input).start()
    exit_code = process.wait()
    with kill_lock:
        os._exit(exit_code)


if __name__ == "__main__":
    run_program = run_in_process_group if hasattr(os, "killpg") else run_as_child
    run_program(sys.argv[1:])
