"""Errors that a user can fix. Each message names the file or key, the cause and the fix."""

import difflib
from collections.abc import Iterable


class PipelineError(Exception):
    """The base of every error that is reported without a traceback."""


class ConfigError(PipelineError, ValueError):
    """The project file, or an argument, asks for something that cannot be done."""


class DataError(PipelineError, ValueError):
    """Input data cannot be used."""


class StoreError(PipelineError):
    """An artifact is absent, damaged or out of date."""


class DeviceError(PipelineError):
    """The requested device is not there."""


class DeviceMemoryError(ConfigError):
    """The settings need more memory than the device has."""


class TrainingError(PipelineError):
    """Training could not finish."""


class DivergedError(TrainingError):
    """The loss or a weight is no longer finite."""


class CheckError(TrainingError):
    """A result misses a threshold that the project file sets."""


def suggest(name: str, valid: Iterable[str], most: int = 1) -> str:
    """A sentence that points from a wrong name to the nearest valid ones."""
    choices = list(valid)
    if not choices:
        return "None is defined."
    nearest = difflib.get_close_matches(name, choices, n=most, cutoff=0.5)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    return f"Choose from: {', '.join(choices[:40])}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    count = 2 if lines and lines[0].rstrip().endswith(":") else 1
    if lines:
        return " ".join(lines[:count])[:300].rstrip(".")
    return type(error).__name__
