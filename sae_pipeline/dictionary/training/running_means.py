"""The means of a training's metrics, summed on the device so that no step waits for it."""

import torch
from torch import Tensor

NAMES = ("loss", "fvu", "l0")


class RunningMeans:
    def __init__(self, device: str) -> None:
        self._totals = torch.zeros(len(NAMES) + 1, device=device)
        """The sum of each metric, followed by the number of steps."""

    def add(self, values: Tensor) -> None:
        """One step's values, in the order of `NAMES`."""
        self._totals[:-1].add_(values)
        self._totals[-1:].add_(1)

    def take(self) -> dict[str, float]:
        """The means over the steps since the last call."""
        *sums, steps = self._totals.tolist()
        self._totals.zero_()
        return {name: total / steps for name, total in zip(NAMES, sums, strict=True)}

    def state(self) -> dict[str, Tensor]:
        return {"totals": self._totals}
