"""What a labeller gets of a feature, and what it gives back."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.engine.store.artifact import Artifact

_FEWEST_TRIALS = 3
_BEYOND_CHANCE = 1.645
"""Standard errors: a label that means nothing passes one time in twenty."""


class Spots(NamedTuple):
    """Places in contexts, from the quarters of the feature's range in turn."""

    contexts: np.ndarray
    positions: np.ndarray
    activations: np.ndarray

    def only(self, chosen: np.ndarray | slice) -> "Spots":
        return Spots(*(column[chosen] for column in self))


class Sampled(NamedTuple):
    feature: int
    seen: Spots
    unseen: Spots
    """Where it fires, followed by where it does not."""


class Label(NamedTuple):
    label: str
    score: float | None
    reliable: bool

    @classmethod
    def judged(cls, label: str, fits: np.ndarray, trials: Spots) -> "Label":
        """`fits` says how well the label fits each trial. The score is the AUROC of that for telling which fire."""
        fires = trials.activations > 0
        firing = int(fires.sum())
        silent = int((~fires).sum())
        if min(firing, silent) < _FEWEST_TRIALS:
            return cls(label, None, False)
        ranks = rankdata(fits)
        score = float((ranks[fires].mean() - (firing + 1) / 2) / silent)
        error = np.sqrt(ranks.var(ddof=1) / (len(ranks) * firing * silent))  # under chance, with ties
        return cls(label, score, bool(score - 0.5 > _BEYOND_CHANCE * error))


class Evidence:
    """The samples of a `features/` asset, and their contexts."""

    def __init__(self, features: Artifact) -> None:
        self._features = features
        self._samples = tables.Keyed(features.checked(schemas.SAMPLES))
        self._path = features.checked(schemas.CONTEXTS)
        rows = tables.read(self._path, ["context", "tokens", "prompt", "roles", "grid"]).to_pylist()
        self.texts = {row["context"]: row for row in rows if row["tokens"] or row["prompt"]}
        self.picture_numbers = {row["context"] for row in rows if row["grid"] is not None} - self.texts.keys()

    @cached_property
    def pictures(self) -> dict[int, bytes]:
        rows = tables.read(self._path, ["context", "image"]).to_pylist()
        return {row["context"]: row["image"] for row in rows if row["image"]}

    def of(self, feature: int) -> Sampled:
        table = self._samples.rows(feature)
        spots = Spots(*(table[name].to_numpy() for name in ("context", "position", "activation")))
        is_unseen = table["unseen"].to_numpy()
        return Sampled(feature, spots.only(~is_unseen), spots.only(is_unseen))

    def is_text(self, sampled: Sampled) -> bool:
        return int(sampled.seen.contexts[0]) in self.texts
