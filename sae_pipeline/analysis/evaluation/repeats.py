"""Whether a repeated row flatters an SAE's mean L0."""

from typing import NamedTuple

from sae_pipeline.activations.storage.repeats import SAMPLE_ROWS, find_repeat
from sae_pipeline.analysis.evaluation.coding import encode_rows, spread
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.dictionary.base import Sae


class OtherRows(NamedTuple):
    l0: float
    warning: str


def l0_without_repeats(sae: Sae, sources: dict[str, Source]) -> OtherRows | None:
    """For the first source that has such a row."""
    for name, source in sources.items():
        indexes = spread(len(source.train), SAMPLE_ROWS)
        repeat = find_repeat(source.train[indexes].numpy())
        if repeat and len(others := indexes[~repeat.copies]):
            l0 = sum(len(coded.values) for coded in encode_rows(sae, source.train, others)) / len(others)
            return OtherRows(
                l0,
                f"{name}: {repeat.describe()}. Every mean includes them: on the other rows L0 is {l0:.1f}, and k is "
                f"{sae.k}. Remove them from the data.",
            )
    return None
