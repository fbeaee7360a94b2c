"""The innermost block of the 8-bit product, for each x86 instruction set. In LLVM's terms, as Numba has no vectors.

All sum the same whole numbers and scale them alike, so the instruction set changes no result.
"""

import itertools
import platform
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from sae_pipeline.kernels.cpu.scalars import emit_prefetch

_BYTES_AHEAD = 768


class Instructions(NamedTuple):
    feature: str
    lanes: int
    rows: int
    """Of one block, which is two vectors wide: as many as leave registers for the weights and the input."""
    sums: Any
    """What a lane sums in. The type of a block's `starts` is how it knows its instructions."""
    panels_per_task: int
    tile_rows: int
    """As many packed rows as stay in the second-level cache of processors that take this path."""

    @property
    def latents(self) -> int:
        return 2 * self.lanes


VNNI = Instructions("avx512vnni", lanes=16, rows=12, sums=np.int32, panels_per_task=1, tile_rows=768)
AVX512 = Instructions("avx512bw", lanes=16, rows=12, sums=np.uint16, panels_per_task=1, tile_rows=768)
AVX2 = Instructions("avx2", lanes=8, rows=6, sums=np.int16, panels_per_task=8, tile_rows=192)
_FASTEST_FIRST = VNNI, AVX512, AVX2


def usable_instructions() -> list[Instructions]:
    """Fastest first. LLVM would abort on an instruction that its target lacks."""
    for_this_host = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None and numba.config.ENABLE_AVX
    features = binding.get_host_cpu_features() if platform.machine() == "x86_64" and for_this_host else {}
    return [each for each in _FASTEST_FIRST if features.get(each.feature) and features.get("fma")]


@intrinsic
def write_block(context: Any, x_words: Any, x_terms: Any, words: Any, starts: Any, terms: Any, out: Any) -> Any:
    """From one panel of each matrix, fills the top left of the bfloat16 `out` with

    (sum · x_terms[0] + x_terms[1]) · terms[0] + x_terms[2] · terms[1] + terms[2]
    """

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = (
            target.make_array(kind)(target, builder, each) for kind, each in zip(signature.args, values, strict=True)
        )
        x_words, x_terms, words, starts, terms, out = arrays
        (own,) = (each for each in _FASTEST_FIRST if numba.from_dtype(np.dtype(each.sums)) == signature.args[3].dtype)
        block = _Block(builder, own)
        lines = block.lines(out)
        block.write(block.sums(x_words, words, starts), x_terms, terms, lines)

    return numba.void(x_words, x_terms, words, starts, terms, out), generate


class _Block:
    def __init__(self, builder: Any, instructions: Instructions) -> None:
        self._builder = builder
        self._is_vnni = instructions is VNNI
        self._rows = instructions.rows
        self._lanes = instructions.lanes
        if instructions is AVX2:
            self._multiply_bytes = "x86.avx2.pmadd.ub.sw"
            self._add_pairs = "x86.avx2.pmadd.wd"
        else:
            self._multiply_bytes = "x86.avx512.pmaddubs.w.512"
            self._add_pairs = "x86.avx512.pmaddw.d.512"
        self._places = list(itertools.product(range(self._rows), range(2)))
        self._bytes, self._pairs, self._words = (
            ir.VectorType(ir.IntType(bits), 32 * self._lanes // bits) for bits in (8, 16, 32)
        )

    def lines(self, out: Any) -> list[Any]:
        """Where each row of the block goes. They are fetched while the sums are made."""
        stride = self._builder.extract_value(out.strides, 0)
        lines = [self._part(out.data, stride, row, ir.IntType(8)) for row in range(self._rows)]
        for line in lines:
            emit_prefetch(self._builder, line, level=2, to_write=True)
        return lines

    def sums(self, x_words: Any, words: Any, starts: Any) -> list[Any]:
        builder = self._builder
        kind = self._words if self._is_vnni else self._pairs
        sums = [cgutils.alloca_once_value(builder, self._words(None)) for _ in self._places]
        chunks, length, _ = cgutils.unpack_tuple(builder, words.shape)
        with cgutils.for_range(builder, chunks) as chunk:
            first = [self._load(self._part(starts.data, chunk.index, 2, kind), column) for column in range(2)]
            totals = [cgutils.alloca_once_value(builder, first[column]) for _, column in self._places]
            start = builder.mul(chunk.index, length)
            with cgutils.for_range(builder, builder.add(start, length), start) as loop:
                x_now = self._part(x_words.data, loop.index, self._rows, ir.IntType(32))
                if self._lanes == VNNI.lanes:
                    emit_prefetch(
                        builder, cgutils.pointer_add(builder, x_now, _BYTES_AHEAD, cgutils.voidptr_t), level=1
                    )
                weights = [
                    self._load(self._part(words.data, loop.index, 2, self._words), column) for column in range(2)
                ]
                for (row, column), total in zip(self._places, totals, strict=True):
                    x = self._spread(self._load(x_now, row))
                    builder.store(self._multiply_add(builder.load(total), x, weights[column]), total)
            for whole, total in zip(sums, map(builder.load, totals), strict=True):
                ones = self._pairs([1] * 2 * self._lanes)
                wide = total if self._is_vnni else self._call(self._add_pairs, self._words, total, ones)
                builder.store(builder.add(builder.load(whole), wide), whole)
        return sums

    def write(self, sums: list[Any], x_terms: Any, terms: Any, lines: list[Any]) -> None:
        builder = self._builder
        floats = ir.VectorType(ir.FloatType(), self._lanes)
        halves = ir.VectorType(ir.IntType(16), self._lanes)

        def fused(*arguments: Any) -> Any:
            return self._call(f"fma.v{self._lanes}f32", floats, *arguments)

        for (row, column), total in zip(self._places, sums, strict=True):
            a, b, c = (self._spread(self._load(x_terms.data, term * self._rows + row)) for term in range(3))
            p, q, r = (
                self._load(builder.bitcast(terms.data, floats.as_pointer()), 2 * term + column) for term in range(3)
            )
            value = fused(fused(builder.sitofp(builder.load(total), floats), a, b), p, fused(c, q, r))
            rounded = builder.add(builder.bitcast(value, self._words), self._words([0x8000] * self._lanes))
            narrow = builder.trunc(builder.lshr(rounded, self._words([16] * self._lanes)), halves)
            line = builder.bitcast(lines[row], halves.as_pointer())
            builder.store(narrow, cgutils.gep(builder, line, column), align=2)

    def _multiply_add(self, total: Any, x: Any, weight: Any) -> Any:
        if self._is_vnni:
            return self._call("x86.avx512.vpdpbusd.512", self._words, total, x, weight)
        factors = (self._builder.bitcast(each, self._bytes) for each in (x, weight))
        return self._builder.add(total, self._call(self._multiply_bytes, self._pairs, *factors))

    def _part(self, data: Any, number: Any, size: int, kind: Any) -> Any:
        """Where that part begins, of parts that each hold `size` elements of `kind`."""
        builder = self._builder
        return builder.gep(builder.bitcast(data, kind.as_pointer()), [builder.mul(number, number.type(size))])

    def _load(self, pointer: Any, number: int) -> Any:
        return self._builder.load(cgutils.gep(self._builder, pointer, number), align=4)

    def _spread(self, scalar: Any) -> Any:
        vector = self._builder.insert_element(ir.VectorType(scalar.type, self._lanes)(None), scalar, ir.IntType(32)(0))
        return self._builder.shuffle_vector(vector, vector, self._words(None))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, kind, f"llvm.{name}"), arguments)
