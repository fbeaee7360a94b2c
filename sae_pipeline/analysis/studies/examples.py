"""The documents that illustrate a finding, and the shares for its chart. All are from the second half."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from sae_pipeline.analysis.studies.documents import Documents
from sae_pipeline.analysis.studies.findings import Finding, Halves
from sae_pipeline.analysis.studies.values import as_text

_EXAMPLES = 3
_SHOWN_SIDE = 160
_MOST_CHARACTERS = 6000
_MOST_COLUMNS = 12
_LONGEST_CELL = 80


class Example(NamedTuple):
    path: str
    record: int | None
    text: str
    picture: bytes | None
    columns: dict[str, str]


class Bar(NamedTuple):
    name: str
    share: float
    documents: int
    is_its_side: bool


class Illustration(NamedTuple):
    bars: list[Bar]
    share_inside: float
    share_outside: float
    """Of the finding's side, and of the other documents."""
    inside: list[Example]
    """From the finding's side, with its feature at its strongest."""
    outside: list[Example]
    """From the other side, without it."""


def illustrate(findings: list[Finding], documents: Documents, halves: Halves) -> list[Illustration]:
    sides = [_its_side(each, halves) for each in findings]
    picks = []
    for number, (finding, side) in enumerate(zip(findings, sides, strict=True)):
        strongest = np.argsort(-finding.strengths, kind="stable")
        shuffled = np.random.default_rng(number).permutation(len(side))
        inside = strongest[(side & finding.marks)[strongest]]
        outside = shuffled[(~side & ~finding.marks)[shuffled]]
        picks.append([_first_distinct(halves.second[each], documents) for each in (inside, outside)])
    examples = _examples(documents, [number for pair in picks for own in pair for number in own])

    weights = halves.tested.weights
    bins = halves.question.bins[halves.second]
    illustrations = []
    for finding, side, (inside, outside) in zip(findings, sides, picks, strict=True):
        bars = []
        for number in np.unique(bins).tolist():
            own = bins == number
            share = np.average(finding.marks[own], weights=weights[own])
            bars.append(Bar(halves.question.bin_names[number], share, int(own.sum()), bool(side[own].mean() > 0.5)))
        shares = [np.average(finding.marks[own], weights=weights[own]) if own.any() else 0 for own in (side, ~side)]
        shown = [[examples[number] for number in own] for own in (inside, outside)]
        illustrations.append(Illustration(bars, shares[0], shares[1], shown[0], shown[1]))
    return illustrations


def _its_side(finding: Finding, halves: Halves) -> np.ndarray:
    """Its group, or the documents whose number is beyond the mean."""
    outcome = halves.outcome(finding.pattern)
    return np.asarray((outcome - outcome.mean()) * finding.pattern.direction > 0)


def _first_distinct(numbers: np.ndarray, documents: Documents) -> list[int]:
    firsts = np.sort(np.unique(documents.clusters[numbers], return_index=True)[1])
    return list(numbers[firsts[:_EXAMPLES]].tolist())


def _examples(documents: Documents, numbers: list[int]) -> dict[int, Example]:
    examples = {}
    for number, entry in documents.read(numbers):
        corpus, own = documents.place(number)
        path = corpus.file_of(own).path.encode("utf-8", "backslashreplace").decode()
        cells = {name: as_text(value) for name, value in entry.columns.items() if not isinstance(value, bytes)}
        examples[number] = Example(
            path=f"{corpus.name}: {path}" if len(documents.corpora) > 1 else path,
            record=entry.record if entry.record >= 0 else None,
            text=_cut(entry.text, _MOST_CHARACTERS),
            picture=picture_of(documents, number),
            columns={name: _cut(cell, _LONGEST_CELL) for name, cell in list(cells.items())[:_MOST_COLUMNS] if cell},
        )
    return examples


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def picture_of(documents: Documents, number: int) -> bytes | None:
    """As a small JPEG. None for a text."""
    corpus, own = documents.place(number)
    if not corpus.dataset.modality.has_pictures:
        return None
    (by_size,) = corpus.dataset.items(corpus.unit_of(own))
    image = Image.fromarray(by_size[max(by_size)].transpose(1, 2, 0))
    image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    stream = io.BytesIO()
    image.save(stream, "jpeg", quality=80)
    return stream.getvalue()
