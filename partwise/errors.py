"""The exception for invalid user input, and helpers that raise it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

MIN_SUGGESTION_SIMILARITY = 0.5


class InputError(ValueError):
    """An invalid file, directory or setting. The command line prints the message as one line, without a traceback."""


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choice most similar to `value`, or "" if no choice is similar."""
    matches = get_close_matches(value, list(choices), n=1, cutoff=MIN_SUGGESTION_SIMILARITY)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or the name of its type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def wrap_read_errors(path: Path | str, file_type: str) -> Iterator[None]:
    """Convert any exception in the block into an `InputError` that names `path` and `file_type`, e.g. "JSON file"."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: this {file_type} is missing") from None
    except MemoryError:
        raise InputError(f"{path}: there is not enough memory to read this {file_type}") from None
    except KeyError as error:
        raise InputError(f"{path}: this {file_type} lacks {error}") from error
    except Exception as error:  # Parsers of binary formats raise arbitrary exception types.
        raise InputError(f"{path}: cannot read this {file_type}: {error}") from error


def check_argument(is_valid: bool, name: str, value: object, expected: str) -> None:
    """Raise `InputError` with the message "`name` must be `expected`, got `value`" unless `is_valid`."""
    if not is_valid:
        raise InputError(f"{name} must be {expected}, got {value!r}")
