"""What the device at hand is good at."""

from functools import cache

import torch


@cache
def has_native_bfloat16(device: str) -> bool:
    """Where bfloat16 is emulated, it is slower than float32."""
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if kind != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))
