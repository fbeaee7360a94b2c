"""Replaying a step as one CUDA graph. Launching its many small kernels one by one takes longer than they run."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class CudaGraphStep:
    """`update` must never wait for the device, and must keep its state in tensors that it changes in place."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._batches: list[Tensor] = []

    def run(self, update: Callable[[list[Tensor]], None], batches: list[Tensor], shapes: Hashable) -> None:
        """`shapes` names whatever else decides the kernels that `update` launches."""
        self._batches = self._batches or [torch.empty_like(batch) for batch in batches]
        for kept, batch in zip(self._batches, batches, strict=True):
            kept.copy_(batch)
        if shapes not in self._graphs:  # the first time runs plainly, which compiles the kernels
            self._graphs[shapes] = None
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                update(self._batches)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        graph = self._graphs[shapes]
        if graph is None:
            graph = self._graphs[shapes] = torch.cuda.CUDAGraph()
            # Thread-local, since another thread may be copying the next batches meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                update(self._batches)
        graph.replay()
