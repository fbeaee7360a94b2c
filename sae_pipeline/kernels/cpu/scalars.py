"""What Numba kernels share: their options, prefetching, and reading float32 or bfloat16 (as uint16) with one code.

Numba's cache watches only a kernel's own file. A change to what kernels in other files call must edit those too.
Assigning to a slice, or `min` of an array, takes it seconds to compile, so kernels have plain loops.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.cpu_options import ParallelOptions
from numba.extending import intrinsic, overload

from sae_pipeline.kernels.compiling import compiled

# No "nnan" or "ninf": a diverged run must show as one.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz"}}
_OPTIONS |= {"no_cfunc_wrapper": True}
serial: Any = compiled(**_OPTIONS)
inner: Any = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
"""Only kernels may call it. They are cached with it."""
# Numba would also make a parallel loop of each array expression, and take seconds over it.
_NOT_PARALLEL = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")
threaded: Any = compiled(parallel=ParallelOptions(dict.fromkeys(_NOT_PARALLEL, False)), **_OPTIONS)
prange: Any = numba.prange


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Starts fetching that cache line. Any address is safe."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(values[0], cgutils.voidptr_t), level=2)

    return numba.void(address), generate


def emit_prefetch(builder: Any, pointer: Any, level: int, to_write: bool = False) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, *map(cgutils.int32_t, (int(to_write), 4 - level, 1))])


def widen(stored: Any) -> Any:
    """The float32 value of a stored element. For use inside kernels."""


def narrow(value: Any, like: Any) -> Any:
    """A float32 as an element of the array `like`, rounded to nearest even. For use inside kernels."""


@overload(widen, inline="always")
def _widen(stored):  # type: ignore[no-untyped-def]  # Numba wants the signatures below to match exactly
    if stored == numba.uint16:
        return lambda stored: np.uint32(stored << 16).view(np.float32)
    return lambda stored: stored


@overload(narrow, inline="always")
def _narrow(value, like):  # type: ignore[no-untyped-def]
    def to_bfloat16(value, like):  # type: ignore[no-untyped-def]
        bits = np.float32(value).view(np.uint32)
        return np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)

    if like.dtype == numba.uint16:
        return to_bfloat16
    return lambda value, like: value
