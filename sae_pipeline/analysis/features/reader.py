"""Reading and searching an SAE's features, with their labels."""

import io
import operator
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow
from PIL import Image

from sae_pipeline.analysis.details import EmbedderDetails
from sae_pipeline.analysis.features import display, schemas, search, tables
from sae_pipeline.analysis.features.embedder import Embedder
from sae_pipeline.analysis.features.meanings import Meanings, closest
from sae_pipeline.analysis.features.search import Match
from sae_pipeline.analysis.features.words import content_words
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.engine.copies.cache import PushedAsset
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.store import project_root_of, store_of
from sae_pipeline.errors import ConfigError

_FROM_LABELS = ("label", "by", "score", "reliable", "note", "generated")
_OF_SOME_SAES = ("relative_norm", "owner", "steers", "layer")


@dataclass(frozen=True)
class Example:
    text: str | None
    """Around the token, or the whole document for a pooled row. For a diffusion model, the prompt."""
    token: str | None
    activation: float
    path: str
    record: int | None
    """Its number in the file, from 0."""
    item: int
    split: str
    position: int
    timestep: int | None
    tokens: list[str] | None = field(repr=False)
    """The whole window."""
    activations: dict[int, float] = field(repr=False)
    """By position, where the feature fires."""
    _image: bytes | None = field(repr=False)

    @property
    def image(self) -> Image.Image | None:
        if not self._image:
            return None
        return Image.open(io.BytesIO(self._image))


@dataclass(frozen=True)
class Feature:
    number: int
    label: str | None
    score: float | None
    """The label's AUROC on unseen examples."""
    density: float
    id: str = field(repr=False)
    """It stays with the feature in later versions, whatever its number."""
    by: str | None = field(repr=False)
    reliable: bool | None = field(repr=False)
    note: str | None = field(repr=False)
    max: float = field(repr=False)
    tokens: list[str] = field(repr=False)
    promotes: dict[str, float] = field(repr=False)
    suppresses: dict[str, float] = field(repr=False)
    neighbours: dict[int, float] = field(repr=False)
    steers: float | None = field(repr=False)
    """From 0 to 1: how far adding it moves a causal model's output to the tokens that it promotes."""
    reproduced: float | None = field(repr=False)
    status: str = field(repr=False)
    relative_norm: float | None = field(repr=False)
    """A crosscoder's: 0 if it is only in other sources than the last, and 1 if it is only in that."""
    owner: str | None = field(repr=False)
    """The one source of a crosscoder that has it, if latent scaling agrees."""
    layer: int | None = field(repr=False)
    """A cross-layer transcoder's: which of its layers it reads, from 0."""
    _features: "Features" = field(repr=False, compare=False)

    @cached_property
    def examples(self) -> list[Example]:
        """The strongest first, and then some from each quarter of the range."""
        return self._features._examples_of(self.number)

    def strongest_examples(self, count: int) -> list[Example]:
        """The first of `examples`, without reading the rest."""
        return self._features._examples_of(self.number, count)

    def __str__(self) -> str:
        return display.feature_text(self)

    def _repr_html_(self) -> str:
        return display.feature_html(self)


class FeatureList(list[Feature]):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return FeatureList(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return display.list_text(self)

    def _repr_html_(self) -> str:
        return display.list_html(self)


class Features:
    """It keeps reading the version that it opened."""

    def __init__(self, features: Artifact, labels: Artifact | None) -> None:
        self._artifact = features
        self._labels = labels
        self.table = tables.read(features.checked(schemas.FEATURES))
        """One row per feature, with its label, as a PyArrow table."""
        labelled = tables.read(labels.checked(schemas.LABELS)) if labels else None
        for name in _FROM_LABELS:
            nulls = pyarrow.nulls(len(self.table), schemas.LABEL.field(name).type)
            self.table = self.table.append_column(name, nulls if labelled is None else labelled[name])

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Feature]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self):,} features of {self._artifact.manifest.key.partition('/')[2]}>"

    def _repr_html_(self) -> str:
        return display.list_html(self)

    def __getitem__(self, number: Any) -> Any:
        """One feature for a number, and a list of them for a slice or several numbers."""
        if isinstance(number, slice):
            number = range(len(self))[number]
        if isinstance(number, Iterable) and getattr(number, "ndim", None) != 0:
            return FeatureList(map(self.__getitem__, number))
        if not -len(self) <= operator.index(number) < len(self):
            raise IndexError(f"There is no feature {number}. This SAE has {len(self):,}, numbered from 0.")
        (row,) = self.table.slice(operator.index(number) % len(self), 1).to_pylist()
        pairs = {key: dict(each.values() for each in row[key]) for key in ("promotes", "suppresses", "neighbours")}
        values: dict[str, Any] = (
            dict.fromkeys(_OF_SOME_SAES) | row | pairs | {"number": row["feature"], "_features": self}
        )
        return Feature(**{name: values[name] for name in Feature.__dataclass_fields__})

    def search(self, query: str, limit: int | None = None) -> FeatureList:
        """By number, label, note, the words that a feature fires on, their meaning, and file names. Best first."""
        return FeatureList(self[number] for number in list(self.matches(query))[:limit])

    def matches(self, query: str, also_close: np.ndarray | float = 0.0) -> dict[int, Match]:
        """The numbers of the features that `search` finds, in its order. `also_close` is added to each's closeness."""
        query = query.strip()
        related = closest(self._closeness(query) + also_close) if content_words(query) else {}
        found = []
        for number, label, words, files, largest in self._index:
            match = search.match(search.rank(query, number, label, words, files), related.get(number))
            if match.rank < search.MISSED:
                found.append((match, -largest, number))
        return {number: match for match, _, number in sorted(found)}

    @property
    def searches_by_meaning(self) -> bool:
        """Whether its labels were built with a sentence embedder."""
        return self._meanings is not None

    def _closeness(self, query: str) -> np.ndarray:
        if self._meanings:
            try:
                return self._meanings.closeness(query)
            except ConfigError as error:
                warnings.warn(f"This search goes by words alone, and not by meaning. {error}", stacklevel=4)
        return np.zeros(len(self))

    @cached_property
    def _meanings(self) -> Meanings | None:
        if not self._labels or schemas.MEANINGS not in self._labels.manifest.files:
            return None
        details = EmbedderDetails.of(self._labels)
        name = str(details.embedder)
        folder = resolve_path(project_root_of(self._labels.folder), name)
        pretrained = Pretrained.of(name, str(details.embedder_identity), folder, "The labels' embedder")
        return Meanings(self._labels.checked(schemas.MEANINGS), Embedder(pretrained))

    @cached_property
    def _index(self) -> list[tuple[int, str, list[str], list[str], float]]:
        rows = self.table.select(["feature", "label", "note", "words", "tokens", "files", "max"]).to_pylist()
        return [(row["feature"], *search.entry(row), row["files"], row["max"]) for row in rows]

    @cached_property
    def _files(self) -> tuple[tables.Keyed, ...]:
        return tuple(tables.Keyed(self._artifact.checked(name)) for name in (schemas.EXAMPLES, schemas.CONTEXTS))

    def _examples_of(self, number: int, most: int | None = None) -> list[Example]:
        """A feature's `examples`, or only the first of them."""
        examples, contexts = self._files
        found = []
        for row in examples.rows(number)[:most].to_pylist():
            (context,) = contexts.rows(row["context"]).to_pylist()
            activations = dict(zip(row["positions"], row["activations"], strict=True))
            values = {"record": None} | context | row | {"activations": activations, "_image": context["image"]}
            if context["tokens"] and row["position"] < 0:
                values["text"] = "".join(context["tokens"])
            found.append(Example(**{name: values[name] for name in Example.__dataclass_fields__}))
        return found


def open_features(path: str | os.PathLike[str]) -> Features:
    """Opens `<store>/features/<name>`, with the labels of that very version if they are built.

    The store may be a URL that was pushed to.
    """
    pushed = PushedAsset.at(str(path), "features")
    features = Artifact(pushed.fetch("features", ["labels"]) if pushed else path).expect("features")
    key = features.manifest.key
    store = store_of(features.folder)
    versions = list(store.readable_versions(key.replace("features/", "labels/", 1))) if store else []
    labels = next((each for each in versions if each.manifest.inputs[key] == features.manifest.fingerprint), None)
    if versions and labels is None:
        warnings.warn(f"The labels are of another version of {key}, and are left out. Materialize '*'.", stacklevel=2)
    return Features(features, labels)
