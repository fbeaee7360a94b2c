"""Stopping a training on new data that is far worse than the published SAE that it would replace."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.dictionary.training.records import has_rows_made_alike
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import TrainingError

if TYPE_CHECKING:
    from sae_pipeline.dictionary.base import Sae
    from sae_pipeline.dictionary.training.job import Job

QUICK_ROWS = 16384
"""Held-out rows that a new version is judged on before it is published."""
_NOISE = 0.05
"""A rise in FVU that never counts."""
_MOST_ON_THE_SAME_ROWS = 1.5
_MOST_ON_ITS_OWN_ROWS = 2
"""These two are multiples of the published SAE's FVU. New data may simply be harder, so the second is the wider."""


def check_not_far_worse(
    draft: Draft, published: Artifact, memmaps: dict[str, Artifact], job: "Job", read: "Callable[[Path], Sae]"
) -> None:
    """After an edit of the SAE's own settings, any FVU may be what was asked for."""
    from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS
    from sae_pipeline.dictionary.training.updates import obstacle

    widths = [MemmapDetails.of(memmaps[site]).width for site in job.config.paired(job.config.sources[0])]
    fvu = _fvu(Measured.of(draft.manifest).metrics)
    recorded = _fvu(Measured.of(published).metrics)
    if fvu <= recorded + _NOISE or not draft.reusable(CONFIG, WEIGHTS) or obstacle(published, draft, widths):
        return
    is_like_data = has_rows_made_alike(published, memmaps) and not draft.follows_edit
    if is_like_data and fvu > _MOST_ON_ITS_OWN_ROWS * (recorded + _NOISE):
        comparison = f"the published one had {recorded:.3f} on its own data"
    else:
        rival = _fvu_on_todays_rows(read(published.folder), memmaps, job)
        is_worse = fvu > _MOST_ON_THE_SAME_ROWS * rival + _NOISE
        if not is_worse:
            return
        comparison = f"the published one has {rival:.3f} on the same rows"
    raise TrainingError(
        f"{draft.key.replace('/', '.')}: the new version has an FVU of {fvu:.3f}, and {comparison}, so that one stays. "
        f"Check what has changed in the data, or train anew with `sae-pipeline build --force --select {draft.key}`."
    )


def _fvu(metrics: Mapping[str, Any]) -> float:
    return float(metrics.get("fvu_typical", metrics["fvu"]))


def _fvu_on_todays_rows(sae: "Sae", memmaps: dict[str, Artifact], job: "Job") -> float:
    from sae_pipeline.analysis.evaluation.reconstruction import judge, summarize
    from sae_pipeline.analysis.evaluation.sources import open_sources

    sources = open_sources(memmaps, job.config)
    return _fvu(summarize(sae, sources, {name: judge(sae, each, QUICK_ROWS) for name, each in sources.items()}))
