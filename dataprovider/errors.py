"""The exception types, and the wording that their messages share."""

import difflib
import traceback
from collections.abc import Iterable, Sequence


class DataProviderError(Exception):
    """The base of every error that this package raises."""


class ConfigError(DataProviderError, ValueError):
    """An option, a source or a saved state cannot be used as given."""


class DataError(DataProviderError):
    """A file cannot be read as asked. The message names the file, the dataset and the rows."""


class WorkerError(DataProviderError):
    """A user's function raised, or a worker kept dying. The message carries the traceback or the signal."""


class ServiceError(DataProviderError):
    """The coordinator cannot be reached, has ended, or serves something else."""


def nearest(name: object, valid: Iterable[object]) -> str:
    """A sentence that offers the valid name closest to `name`, or else lists a few."""
    names = [str(each) for each in valid]
    if close := difflib.get_close_matches(str(name), names, n=1, cutoff=0.5):
        return f"Did you mean {close[0]!r}?"
    return f"There are: {some([repr(each) for each in names])}." if names else "There are none."


def some(items: Sequence[object], most: int = 8) -> str:
    """The first few of `items`, for a message."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def combined(errors: Sequence[DataProviderError]) -> DataProviderError:
    """One error that lists all of `errors`, so that a user can mend them in one go."""
    messages = list(dict.fromkeys(str(error) for error in errors))
    if len(messages) == 1:
        return errors[0]
    kind = DataError if any(isinstance(error, DataError) for error in errors) else type(errors[0])
    return kind(f"{len(messages):,} problems:\n" + "\n".join(f"- {message}" for message in messages))


def blame(what: str, error: BaseException) -> DataProviderError:
    """The error to report when `what`, which is a user's code, raised `error`."""
    if isinstance(error, DataProviderError):
        return error
    return WorkerError(f"{what} raised {type(error).__name__}:\n{''.join(traceback.format_exception(error)).rstrip()}")
