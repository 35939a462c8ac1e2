"""The entry point of the `partwise` command."""

import gc
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from experiments import signals
from experiments.arguments import parse_arguments
from experiments.user_modules import import_user_modules
from partwise.errors import InputError

GC_THRESHOLD = 50_000  # At Python's default, garbage collection slows importing torch and parsing large JSON files.

logger = logging.getLogger("partwise")


def _configure_process() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Page faults otherwise take a tenth of the time on a CPU.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Such an image is rejected, in one line.
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A class name may not fit the terminal's encoding.


def _configure_logging() -> None:
    rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO if rank == 0 else logging.WARNING)


def _run_command(argv: Sequence[str]) -> int:
    try:
        arguments = parse_arguments(argv)
        import_user_modules(arguments.module_names)
        arguments.run_command(arguments)
    except (InputError, OSError) as error:
        if not signals.is_interrupted():
            print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    Args:
        argv: The arguments after `partwise`. If None, they are read from `sys.argv`, and SIGINT and SIGTERM end the
            process. Otherwise the caller's signal handlers are left in place.
    """
    _configure_process()
    _configure_logging()
    if argv is not None:
        return _run_command(argv)
    try:
        signals.install_signal_handlers()
        return _run_command(sys.argv[1:])
    except BaseException:
        if not signals.is_interrupted():
            raise
        return 1  # An exit handler of `signals` replaces this code by that of the signal.
