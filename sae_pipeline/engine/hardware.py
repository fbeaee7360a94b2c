"""What the device at hand is good at."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from sae_pipeline.engine.limits import host_memory


@cache
def has_native_bfloat16(device: str) -> bool:
    """Where bfloat16 is emulated, it is slower than float32."""
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if kind != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))


def device_memory(device: str) -> int:
    """What a step that has leased the device can count on."""
    if device.startswith("cuda"):
        return int(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    if device == "mps":
        return int(torch.mps.recommended_max_memory())
    return host_memory()


def room_on(device: str, ranks: int, stated: int | None) -> int:
    """The memory of each of a machine's ranks, unless the project states it. Those on a CPU share the host's."""
    return stated or device_memory(device) // (ranks if device == "cpu" else 1)


def is_out_of_memory(error: BaseException) -> bool:
    """On MPS that is a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def to_device(tensor: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """Without waiting, where that is safe. On MPS such a copy may read memory that has been freed."""
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def on_device(device: str) -> AbstractContextManager[object]:
    """Each thread has its own current GPU. Triton launches there, and pinning memory would open a context on GPU 0."""
    if device.startswith("cuda"):
        return torch.cuda.device(device)
    return nullcontext()


class HostCopy:
    """Tensors on their way to the host. From a GPU they go into pinned memory, on a stream of their own."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        device = tensors[0].device
        self._stream = stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if stream is None:
            self._copies = [each.cpu() for each in tensors]
            return
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            self._copies = [each.to("cpu", non_blocking=True) for each in tensors]
        for each in tensors:
            each.record_stream(stream)

    def arrived(self) -> list[torch.Tensor]:
        if self._stream is not None:
            self._stream.synchronize()
        return self._copies
