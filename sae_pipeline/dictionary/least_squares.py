"""The best linear map from a transcoder's input to its target: its baseline, and where its skip starts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_RIDGE = 1e-5
"""Times the inputs' mean variance. Rows after a layer norm have a direction with none."""


class LeastSquares:
    """Sums are taken around the first rows' means, so that float32 products lose nothing to a large mean."""

    def __init__(self) -> None:
        self._centres: tuple[Tensor, Tensor] | None = None
        self._gram: Any = 0
        self._cross: Any = 0

    def add(self, inputs: Tensor, targets: Tensor, weight: float = 1.0) -> None:
        self._centres = self._centres or (inputs.mean(0), targets.mean(0))
        x = pad(inputs - self._centres[0], (0, 1), value=1)
        y = targets - self._centres[1]
        self._gram += weight * (x.T @ x).cpu().double()
        self._cross += weight * (x.T @ y).cpu().double()

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weight [target width, width] and the bias."""
        assert self._centres is not None
        gram = self._gram.clone()
        x, y = self._centres
        gram.diagonal()[:-1] += _RIDGE * gram.diagonal()[:-1].mean() + 1e-30
        solution = torch.linalg.solve(gram, self._cross).to(x)
        return solution[:-1].T, y + solution[-1] - x @ solution[:-1]
