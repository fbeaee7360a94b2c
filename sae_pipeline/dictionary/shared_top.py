"""The largest of values that several ranks hold, found exactly.

Each rank sends a little more than its even share of them. That is enough unless a rank's smallest sent value is still
above the cut, and then all send more. So what is sent follows from how many are wanted, and not from the total.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sae_pipeline.dictionary.ranks import Ranks

_SPARE = 8


class Top(NamedTuple):
    is_kept: Tensor
    """Which of this rank's values are among the largest. Of equal values, those of the earlier rank are."""
    smallest: Tensor
    """[groups, 1]: the smallest that is kept on any rank."""


@torch.no_grad()
def shared_top(values: Tensor, count: int, ranks: Ranks) -> Top:
    """The `count` largest in each group of `values` [groups, n] over all ranks. n may differ between ranks."""
    held = values.shape[1]
    sent = min(2 * count // ranks.count + _SPARE, count)
    while True:
        padded = pad(values, (0, max(sent - held, 0)), value=-torch.inf)
        own, places = padded.topk(sent)
        by_rank = ranks.gather(own).transpose(0, 1)
        everyone = by_rank.flatten(1)
        smallest = everyone.topk(count, sorted=False).values.amin(1, keepdim=True)
        if sent == count or not (by_rank[:, :, -1] > smallest).any():
            break
        sent = min(4 * sent, count)

    is_above = everyone > smallest
    is_tied = everyone == smallest
    room_for_ties = count - is_above.sum(1, keepdim=True)
    is_kept = is_above | (is_tied & (is_tied.cumsum(1) <= room_for_ties))
    own_kept = is_kept.view(by_rank.shape)[:, ranks.number]
    return Top(torch.zeros_like(padded, dtype=torch.bool).scatter_(1, places, own_kept)[:, :held], smallest)
