"""Testing findings from their labels alone: a chat model marks documents, and sees neither codes nor the column."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from sae_pipeline.analysis.labels.chat import Answers, Chat, Shown, quoted
from sae_pipeline.analysis.studies.association import are_discoveries
from sae_pipeline.analysis.studies.documents import Documents
from sae_pipeline.analysis.studies.examples import picture_of
from sae_pipeline.analysis.studies.findings import Finding, Halves
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime

_ASKED_WITH = 100
_ASKED_WITHOUT = 200
"""Documents with and without the feature."""
_PER_REQUEST = 10
_MOST_CHARACTERS = 2000
MOST_REQUESTS_EACH = (_ASKED_WITH + _ASKED_WITHOUT) // _PER_REQUEST


@dataclass
class Reader:
    chat: Chat
    name: str
    maker: str
    answers: Answers
    threads: int


def check_labels(
    findings: list[Finding], documents: Documents, halves: Halves, reader: Reader, runtime: Runtime
) -> None:
    """Fills in `label_effect` and `label_held`."""
    samples = [_sample(each, documents.draws[halves.second]) for each in findings]
    shown: dict[int, Shown] = {}
    for number, entry in documents.read(halves.second[np.concatenate(samples)]):
        shown[number] = picture_of(documents, number) or quoted(entry.text[:_MOST_CHARACTERS])

    progress = Progress(runtime.log, f"Asking {reader.name} about", len(findings), "findings")
    effects = []
    for finding, sample in zip(findings, samples, strict=True):
        fits = _fits(finding.label, [shown[number] for number in halves.second[sample].tolist()], reader)
        is_answered = ~np.isnan(fits)
        marks = estimated_marks(finding.marks, sample[is_answered], fits[is_answered])
        effects.append(halves.effect(finding.pattern, marks))
        progress.advance(1)
    verdicts = are_discoveries(effects, [each.pattern.direction for each in findings])
    for finding, effect, held in zip(findings, effects, verdicts, strict=True):
        finding.label_effect = effect
        finding.label_held = held


def _sample(finding: Finding, draws: np.ndarray) -> np.ndarray:
    """Places in the second half, with and without the feature, mixed."""
    shuffled = np.argsort(draws, kind="stable")
    has_it = finding.marks[shuffled]
    sample = np.r_[shuffled[has_it][:_ASKED_WITH], shuffled[~has_it][:_ASKED_WITHOUT]]
    return np.random.default_rng(0).permutation(sample)


def _fits(label: str, shown: list[Shown], reader: Reader) -> np.ndarray:
    """1 or 0 for each, and NaN where the reply made no sense."""

    def ask(start: int) -> np.ndarray:
        batch = shown[start : start + _PER_REQUEST]
        answer = reader.answers.get([reader.maker, "fits", label, *batch], lambda: reader.chat.fits(label, batch))
        return np.full(len(batch), np.nan) if answer is None else np.array(answer) > 0

    starts = range(0, len(shown), _PER_REQUEST)
    pool = ThreadPoolExecutor(reader.threads)
    try:
        return np.concatenate(list(pool.map(ask, starts) if reader.threads > 1 else map(ask, starts))).astype(float)
    finally:
        pool.shutdown(cancel_futures=True)


def estimated_marks(has_feature: np.ndarray, asked: np.ndarray, fits: np.ndarray) -> np.ndarray:
    """For every document, a value whose mean over any group is the share of it that the chat model would mark.

    Each has the rate among the asked documents that are like it. An asked one adds its own surprise, for all those
    that it stands for. So a feature only makes the estimate more exact, and cannot lend it an effect.
    """
    marks = np.zeros(len(has_feature))
    for side in (True, False):
        own = has_feature[asked] == side
        if not own.any():
            return np.zeros(len(has_feature))
        rate = fits[own].mean()
        marks[has_feature == side] = rate
        marks[asked[own]] += (fits[own] - rate) * (has_feature == side).sum() / own.sum()
    return marks
