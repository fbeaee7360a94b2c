"""Choosing patterns on one half of the documents, and testing them on the other."""

from dataclasses import dataclass

import numpy as np
import pyarrow
import torch
from scipy import sparse

from sae_pipeline.analysis.studies.association import Effect, LengthAdjusted, are_discoveries
from sae_pipeline.analysis.studies.choosing import Pattern, choose_patterns
from sae_pipeline.analysis.studies.documents import Documents
from sae_pipeline.analysis.studies.lengths import Lengths, most_telling
from sae_pipeline.analysis.studies.question import FEWEST_IN_GROUP, Question
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.errors import DataError

_MOST_SEARCHED = 32_768
_MOST_SEARCHED_CODES = 20_000_000


@dataclass
class Finding:
    pattern: Pattern
    name: str | None
    """The label of its first feature."""
    is_named_well: bool
    group: str
    effect: Effect
    held: bool
    """In the second half of the documents."""
    marks: np.ndarray
    strengths: np.ndarray
    """These two are by document of the second half."""
    label_effect: Effect | None = None
    label_held: bool | None = None
    """Both are from a chat model that was given the label alone."""
    change: str | None = None

    @property
    def label(self) -> str:
        return self.name or f"feature {self.pattern.features[0]}"

    @property
    def confirmed(self) -> bool:
        return self.held and self.label_held is not False


class Halves:
    """Copies of a document are in one half, where together they weigh as much as one document."""

    def __init__(self, documents: Documents, where: str) -> None:
        self._documents = documents
        self.question: Question = documents.question
        is_known = self.question.bins >= 0
        sizes = np.bincount(documents.clusters, is_known)
        self.count = int(is_known.sum())
        self.distinct = int((sizes > 0).sum())
        self._weights = 1 / sizes.clip(1)[documents.clusters]
        self.first = np.flatnonzero(is_known & (documents.draws < 0.5))
        self.second = np.flatnonzero(is_known & (documents.draws >= 0.5))
        if self.distinct < 2 * FEWEST_IN_GROUP:
            raise DataError(
                f"{where}: a study needs {2 * FEWEST_IN_GROUP} documents that are no copies of each other, and there "
                f"are {self.distinct}. Add more. A plain file counts as one document."
            )
        known = np.flatnonzero(is_known)[:: -(-self.count // _MOST_SEARCHED)]
        measure, steps = most_telling(documents.lengths[known], self.question.outcomes[known].astype(float))
        self.lengths = Lengths(documents.lengths[:, measure], steps)
        self.tested = self.adjusted(self.second)

    def adjusted(self, numbers: np.ndarray) -> LengthAdjusted:
        return LengthAdjusted(self.lengths.of(numbers), self._documents.clusters[numbers], self._weights[numbers])

    def outcome(self, pattern: Pattern) -> np.ndarray:
        """In the second half."""
        return np.asarray(self.question.outcomes[self.second, pattern.outcome], float)

    def effect(self, pattern: Pattern, marks: np.ndarray) -> Effect:
        return self.tested.effect(marks, self.outcome(pattern), is_group=self.question.has_groups)

    def searched(self, sae: Sae) -> np.ndarray:
        """As much of the first half as memory allows. The groups take turns, so that a rare one is kept whole."""
        shuffled = self.first[np.argsort(self._documents.draws[self.first], kind="stable")]
        bins = self.question.bins[shuffled]
        by_bin = np.argsort(bins, kind="stable")
        turns = np.empty(len(bins), np.int64)
        turns[by_bin] = np.arange(len(bins)) - np.searchsorted(bins[by_bin], bins[by_bin])
        in_turns = shuffled[np.argsort(turns, kind="stable")][:_MOST_SEARCHED]
        codes = np.minimum(self._documents.row_counts[in_turns] * sae.k, sae.latents).cumsum()
        return np.sort(in_turns[codes <= _MOST_SEARCHED_CODES])


def directions_of(sae: Sae) -> np.ndarray:
    return np.asarray(torch.nn.functional.normalize(sae.W_dec.data.flatten(1).float(), dim=1).cpu())


def find(documents: Documents, halves: Halves, sae: Sae, features: pyarrow.Table) -> list[Finding]:
    """All that were tested, the largest effect first."""
    labels = features["label"].to_pylist()
    reliable = features["reliable"].to_pylist()
    searched = halves.searched(sae)
    codes = sparse.vstack([part for part, _ in documents.codes(sae, searched)], "csc")
    outcomes = halves.question.outcomes[searched].astype(float)
    patterns = choose_patterns(codes, outcomes, halves.adjusted(searched), directions_of(sae), labels)
    if not patterns:
        return []

    marks = []
    strengths = []
    for part, _ in documents.codes(sae, halves.second):
        by_feature = part.tocsc()
        marks.append([each.marks(by_feature) for each in patterns])
        strengths.append([each.strengths(by_feature) for each in patterns])
    all_marks = np.concatenate(marks, 1)
    effects = [halves.effect(*each) for each in zip(patterns, all_marks, strict=True)]
    held = are_discoveries(effects, [each.direction for each in patterns])

    findings = []
    for number, (pattern, own_strengths) in enumerate(zip(patterns, np.concatenate(strengths, 1), strict=True)):
        feature = pattern.features[0]
        findings.append(
            Finding(
                pattern,
                name=labels[feature],
                is_named_well=bool(labels[feature]) and reliable[feature] is not False,
                group=halves.question.group_of(pattern.outcome, pattern.direction),
                effect=effects[number],
                held=held[number],
                marks=all_marks[number],
                strengths=own_strengths,
            )
        )
    return sorted(findings, key=lambda each: -each.effect.effect * each.pattern.direction)
