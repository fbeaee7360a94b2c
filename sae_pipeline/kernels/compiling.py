"""Compiling with Numba."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numba

_NO_CACHE = (
    "Numba has no folder that it can write to, so every process compiles its kernels again. Set NUMBA_CACHE_DIR to one."
)


@functools.cache
def _warn_once() -> None:
    """Python's own record of warnings is cleared whenever a library changes the filters."""
    warnings.warn(_NO_CACHE, RuntimeWarning, stacklevel=1)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached beside the source or in the user's cache folder where either can be written."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:
            _warn_once()
            return numba.njit(**options)(function)

    return decorate
