"""The room for a batch's non-zero codes, which a CUDA graph needs as a fixed size."""

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.kernels.ops import Codes


class CodeCapacity:
    def __init__(self, sae: Sae, batch_size: int, *, is_needed: bool) -> None:
        """It is needed where a step is replayed and a penalty, not k, decides how many codes there are."""
        self.is_needed = is_needed
        self.size: int | None = None
        """None until a step has been seen, and where it is not needed."""
        self._fewest_codes = sae.k * batch_size
        self._most_codes = sae.latents * batch_size
        self._peaks = torch.zeros(2, dtype=torch.int64, device=sae.b_dec.device)
        """The most non-zero codes that a batch had in the previous interval, and in the current one."""

    def record(self, codes: Codes) -> None:
        if self.is_needed:
            found = codes.pattern.found
            self._peaks[1].clamp_(min=len(codes.values) if found is None else found)

    def start_interval(self) -> None:
        self._peaks.copy_(self._peaks.flip(0))
        self._peaks[1:].zero_()
        self.update_size()

    def update_size(self) -> None:
        """To over twice the previous interval's peak. It is a power of two, so that it seldom changes."""
        peak = int(self._peaks[0])
        if peak and self.is_needed:
            room = 1 << (2 * max(peak, self._fewest_codes)).bit_length()
            self.size = min(room, self._most_codes)
        else:
            self.size = None

    def state(self) -> dict[str, Tensor]:
        """Under the name that checkpoints hold."""
        return {"entries": self._peaks}
