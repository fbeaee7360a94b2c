"""How much of the column the findings explain, beside plainer descriptions of the documents."""

import re
import zlib
from collections import Counter
from typing import Any

import numpy as np
from scipy import sparse

from sae_pipeline.analysis.studies.documents import Documents
from sae_pipeline.analysis.studies.findings import Finding, Halves
from sae_pipeline.analysis.studies.lengths import Lengths
from sae_pipeline.analysis.studies.prediction import explained
from sae_pipeline.dictionary.base import Sae

_MOST_IN_HALF = 8192
_WORD_SLOTS = 1 << 18
_MOST_CHARACTERS = 20_000


def explained_by_each(documents: Documents, halves: Halves, sae: Sae, findings: list[Finding]) -> dict[str, float]:
    """Each is fitted on the first half, and scored on the second.

    All findings that were tested count, since picking those that held would use the second half.
    """
    picked = [_one_of_each_cluster(documents, half) for half in (halves.first, halves.second)]
    numbers = np.sort(np.concatenate(picked))
    known, unseen = (numbers.searchsorted(each) for each in picked)
    outcomes = halves.question.outcomes[numbers, halves.question.predicted].astype(float)
    if not np.ptp(outcomes[unseen], axis=0).any():
        return {}

    strengths = []
    rows = []
    for codes, means in documents.codes(sae, numbers):
        by_feature = codes.tocsc()
        strengths.append([each.pattern.strengths(by_feature) for each in findings])
        rows.append(means)
    inputs: dict[str, Any] = {"findings": np.concatenate(strengths, 1).T} if findings else {}
    inputs["embedding"] = np.concatenate(rows)
    if documents.lengths[:, 0].any():
        inputs["words"] = _word_counts(documents, numbers)
        inputs["length"] = Lengths(halves.lengths.values[numbers]).curves(len(known))
    are_groups = halves.question.has_groups
    return {
        name: explained(each[known], outcomes[known], each[unseen], outcomes[unseen], are_groups=are_groups)
        for name, each in inputs.items()
    }


def _one_of_each_cluster(documents: Documents, half: np.ndarray) -> np.ndarray:
    """In a random order, so that the first copy does not always stand for its cluster."""
    shuffled = np.random.default_rng(0).permutation(half)
    firsts = np.sort(np.unique(documents.clusters[shuffled], return_index=True)[1])
    return shuffled[firsts[:_MOST_IN_HALF]]


def _word_counts(documents: Documents, numbers: np.ndarray) -> sparse.csr_array:
    """TF-IDF of hashed words, with each document at length one."""
    slots = []
    counts = []
    for _, entry in documents.read(numbers):
        words = re.findall(r"\w+|[^\w\s]", entry.text[:_MOST_CHARACTERS].lower())
        own = Counter(zlib.crc32(word.encode(errors="replace")) % _WORD_SLOTS for word in words)
        slots.append(np.fromiter(own, np.int32))
        counts.append(np.fromiter(own.values(), np.float32))
    _, columns, holders = np.unique(np.concatenate(slots), return_inverse=True, return_counts=True)
    values = (1 + np.log(np.concatenate(counts))) * (1 + np.log(len(numbers) / holders))[columns]
    owners = np.repeat(np.arange(len(numbers)), list(map(len, slots)))
    values /= np.sqrt(np.bincount(owners, values**2))[owners]
    return sparse.csr_array((values, (owners, columns)), (len(numbers), len(holders)))
