"""What the device at hand is good at."""

from functools import cache

import torch


@cache
def has_native_bfloat16(device: str) -> bool:
    """Where bfloat16 is emulated, it is slower than float32."""
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    probes = (getattr(torch.cpu, name, None) for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"))
    return kind == "cpu" and torch.backends.mkldnn.is_available() and any(probe() for probe in probes if probe)
