"""What a labeller gets of a feature, and what it gives back."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow
from scipy.stats import rankdata

from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.engine.store.artifact import Artifact

LEAST_RELIABLE = 0.65
"""With many trials, a label that says very little would still beat chance."""
_FEWEST_TRIALS = 3
_BEYOND_CHANCE = 1.645
"""Standard errors: a label that means nothing passes one time in twenty."""


class Spots(NamedTuple):
    """Places in contexts, from the quarters of the feature's range in turn."""

    contexts: np.ndarray
    positions: np.ndarray
    activations: np.ndarray

    @classmethod
    def of(cls, table: pyarrow.Table) -> "Spots":
        return cls(*(table[name].to_numpy() for name in ("context", "position", "activation")))

    def only(self, chosen: np.ndarray | slice) -> "Spots":
        return Spots(*(column[chosen] for column in self))


class Sampled(NamedTuple):
    feature: int
    seen: Spots
    unseen: Spots
    """Where it fires, followed by where it does not."""
    strongest: Spots
    """Its strongest examples, which the report shows first. Some may lie in unseen contexts."""

    @property
    def written_from(self) -> Spots:
        """The seen places. A very rare feature may have none, and is then labelled from its examples, unscored."""
        if len(self.seen.contexts):
            return self.seen
        return self.strongest if len(self.strongest.contexts) else self.unseen.only(self.unseen.activations > 0)

    @property
    def trials(self) -> Spots:
        return self.unseen if len(self.seen.contexts) else self.unseen.only(slice(0))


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
        return cls(label, score, bool(score >= LEAST_RELIABLE and score - 0.5 > _BEYOND_CHANCE * error))


class Evidence:
    """The samples of a `features/` asset, and their contexts."""

    def __init__(self, features: Artifact) -> None:
        self._features = features
        self._samples = tables.Keyed(features.checked(schemas.SAMPLES))
        self._examples = tables.Keyed(features.checked(schemas.EXAMPLES))
        self._path = features.checked(schemas.CONTEXTS)
        rows = tables.read(self._path, ["context", "tokens", "prompt", "roles", "grid", "leading"]).to_pylist()
        self.texts = {row["context"]: row for row in rows if row["tokens"] or row["prompt"]}
        self.picture_numbers = {row["context"] for row in rows if row["grid"] is not None} - self.texts.keys()
        self.grids = {row["context"]: (row["grid"], row["leading"]) for row in rows}
        """Of a picture: the side of its square of patches, and the number of positions in front of them."""

    @cached_property
    def pictures(self) -> dict[int, bytes]:
        rows = tables.read(self._path, ["context", "image"]).to_pylist()
        return {row["context"]: row["image"] for row in rows if row["image"]}

    def of(self, feature: int) -> Sampled:
        table = self._samples.rows(feature)
        spots = Spots.of(table)
        is_unseen = table["unseen"].to_numpy()
        examples = self._examples.rows(feature)
        strongest = Spots.of(examples).only(examples["group"].to_numpy() == 0)
        kind = self.kind_of(feature)  # in a mixture, some examples may be of another
        strongest = strongest.only(np.array([self._kind(each) == kind for each in strongest.contexts.tolist()], bool))
        return Sampled(feature, spots.only(~is_unseen), spots.only(is_unseen), strongest)

    def kind_of(self, feature: int) -> str | None:
        """What its label is written from: `text` or `pictures`. Imported rows are neither."""
        contexts = self._samples.rows(feature)["context"]
        return self._kind(contexts[0].as_py()) if len(contexts) else None

    def _kind(self, context: int) -> str | None:
        if context in self.texts:
            return "text"
        return "pictures" if context in self.picture_numbers else None

    def is_text(self, sampled: Sampled) -> bool:
        return int(sampled.written_from.contexts[0]) in self.texts
