"""The innermost block of the 8-bit product, for each x86 instruction set. In LLVM's terms, as Numba has no vectors.

Both give the same whole numbers, so the instruction set changes no result.
"""

import itertools
import platform
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

ROWS = 6
TASK_LATENTS = 128
"""The width of the sums that blocks are added to."""


class Instructions(NamedTuple):
    feature: str
    latents: int
    """Of one block: as many as leave registers for the weights and one word of the input."""
    sums: Any
    """What a lane sums in. The type of a block's `starts` is how it knows its instructions."""


VNNI, AVX2 = Instructions("avx512vnni", 64, np.int32), Instructions("avx2", 16, np.int16)


def usable_instructions() -> list[Instructions]:
    """Fastest first. LLVM would abort on an instruction that its target lacks."""
    for_this_host = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None and numba.config.ENABLE_AVX
    features = binding.get_host_cpu_features() if platform.machine() == "x86_64" and for_this_host else {}
    return [each for each in (VNNI, AVX2) if features.get(each.feature)]


@intrinsic
def add_block(context: Any, x_words: Any, words: Any, starts: Any, sums: Any) -> Any:
    """Adds one chunk's dot products to a block of `sums`."""
    return numba.void(x_words, words, starts, sums), _generate_block


def _generate_block(target: Any, builder: Any, signature: Any, values: Any) -> None:
    x_words, words, starts, sums = (
        target.make_array(kind)(target, builder, value) for kind, value in zip(signature.args, values, strict=True)
    )
    has_vnni = signature.args[2].dtype == numba.int32
    latents, lanes = (VNNI.latents, 16) if has_vnni else (AVX2.latents, 8)
    as_bytes, as_pairs, as_words = (ir.VectorType(ir.IntType(bits), 32 * lanes // bits) for bits in (8, 16, 32))

    def vector(start: Any, number: int, kind: Any) -> Any:
        return cgutils.gep(builder, builder.bitcast(start, kind.as_pointer()), number)

    def call(name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}"), arguments)

    def multiply_add(total: Any, x: Any, weight: Any) -> Any:
        if has_vnni:
            return call("avx512.vpdpbusd.512", as_words, total, x, weight)
        pairs = call("avx2.pmadd.ub.sw", as_pairs, builder.bitcast(x, as_bytes), builder.bitcast(weight, as_bytes))
        return builder.add(total, pairs)

    columns = range(latents // lanes)
    first = [builder.load(vector(starts.data, at, as_words if has_vnni else as_pairs), align=2) for at in columns]
    totals = [[cgutils.alloca_once_value(builder, each) for each in first] for _ in range(ROWS)]
    with cgutils.for_range(builder, builder.extract_value(words.shape, 0)) as loop:
        index = loop.index.type
        x_now = builder.gep(x_words.data, [builder.mul(loop.index, index(ROWS))])
        now = builder.gep(words.data, [builder.mul(loop.index, index(latents))])
        weights = [builder.load(vector(now, column, as_words), align=4) for column in columns]
        for row in range(ROWS):
            word = builder.insert_element(as_words(None), builder.load(cgutils.gep(builder, x_now, row)), index(0))
            spread = builder.shuffle_vector(word, word, as_words(None))
            for total, weight in zip(totals[row], weights, strict=True):
                builder.store(multiply_add(builder.load(total), spread, weight), total)
    for row, column in itertools.product(range(ROWS), columns):
        place, total = vector(sums.data, row * TASK_LATENTS // lanes + column, as_words), totals[row][column]
        total = builder.load(total)
        widened = total if has_vnni else call("avx2.pmadd.wd", as_words, total, as_pairs([1] * 16))
        builder.store(builder.add(builder.load(place, align=4), widened), place, align=4)
