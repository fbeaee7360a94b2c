"""A study's page: one file without scripts, for a reader who has never heard of an SAE."""

import base64
import re
from pathlib import Path
from typing import Any, NamedTuple

from sae_pipeline.analysis.studies.build import Result
from sae_pipeline.analysis.studies.examples import Example, Illustration
from sae_pipeline.analysis.studies.findings import Finding
from sae_pipeline.analysis.studies.question import Question
from sae_pipeline.config.studies import FOLDER, Study
from sae_pipeline.web import pages

_EXCERPT = 260
_INPUTS = {
    "findings": "The patterns that were tested",
    "embedding": "The model's whole embedding",
    "words": "Word counts",
    "length": "Length alone",
}


class _Words(NamedTuple):
    """How the page speaks of the question."""

    config: Study
    question: Question
    noun: str

    @property
    def title(self) -> str:
        if self.config.between:
            *others, last = self.question.groups
            return f"What sets {', '.join(others)} and {last} apart?"
        if self.config.by == FOLDER:
            return "What sets the folders apart?"
        forms = {"classes": "What sets the groups of {} apart?", "numbers": "What goes with {}?"}
        return forms.get(self.question.kind, "What changes with {}?").format(f"“{self.config.by}”")

    def side(self, group: str) -> str:
        """Such as `where stars is higher`."""
        question = self.question
        if question.kind == "dates":
            halves = {"later": f"from {question.middle_day} on", "earlier": f"before {question.middle_day}"}
            return halves.get(group, f"in {group}")
        if self.config.by in (None, FOLDER):
            return f"in {group}"
        return f"where {self.config.by} is {group}"

    def other_side(self, group: str) -> str:
        opposites = {"higher": "lower", "lower": "higher"} if self.question.kind == "numbers" else {}
        if self.question.kind == "dates":
            opposites = {"later": "earlier", "earlier": "later"}
        elif len(self.question.bin_names) == 2 and self.question.has_groups:
            opposites = dict(zip(self.question.groups, reversed(self.question.groups), strict=True))
        return self.side(opposites[group]) if group in opposites else "elsewhere"

    def claim(self, finding: Finding, shown: Illustration) -> str:
        return (
            f"It is in {percent(shown.share_inside)} of the {self.noun} {self.side(finding.group)}, and in "
            f"{percent(shown.share_outside)} {self.other_side(finding.group)}."
        )

    def size(self, finding: Finding) -> str:
        if self.question.has_groups:
            return f"+{_number(100 * finding.effect.effect)} points"
        return f"{'+' if finding.effect.effect > 0 else '−'}{_number(abs(finding.effect.effect))}"

    def effect(self, finding: Finding) -> str:
        effect, low, high, _ = finding.effect
        low, high = sorted((low * finding.pattern.direction, high * finding.pattern.direction))
        opening = "At the same length, " if self.noun == "documents" else "In all, "
        if self.question.has_groups:
            size = f"the gap is {_number(100 * effect)} points"
            return f"{opening}{size} (95% interval: {_number(100 * low)} to {_number(100 * high)})."
        size = f"{self.config.by} is {_number(abs(effect))} {finding.group} with it than without"
        return f"{opening}{size} (95% interval: {_number(low)} to {_number(high)})."


def write_study(folder: Path, config: Study, result: Result, noun: str) -> None:
    """`noun` is what the page calls the documents."""
    question = result.halves.question
    if question.has_groups:
        lengths = {name: max(2 * score - 1, 0) for name, score in result.explained.items()}
    else:
        lengths = result.explained
    page = pages.render(
        "study.html",
        result=result,
        words=_Words(config, question, noun),
        scores=[(_INPUTS[name], score, lengths[name]) for name, score in result.explained.items()],
        sae=config.sae,
        percent=percent,
        headline=headline,
        shown=_shown,
    )
    (folder / "index.html").write_text(page, encoding="utf-8", errors="replace")


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or share == 0 else f"{share:.1%}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


def headline(label: str) -> str:
    typeset = re.sub(r'"([^"]*)"', r"“\1”", label)
    return typeset[:1].upper() + typeset[1:]


def _shown(example: Example, label: str) -> dict[str, Any]:
    """Its text comes in parts, of which every second one is a word of the label."""
    terms = sorted(
        {term for term in re.findall(r'"([^"]*)"', label) if term.strip()}, key=lambda term: (-len(term), term)
    )
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, terms))})\b" if terms else r"(?!)", re.IGNORECASE)
    text = example.text.strip()
    first = pattern.search(text)
    start = 0
    if first and first.end() > _EXCERPT:
        start = text.rfind(" ", 0, max(first.start() - _EXCERPT // 2, 0)) + 1
    is_cut = len(text) > _EXCERPT + 40
    excerpt = f"{'…' if start else ''}{text[start : start + _EXCERPT]}{'…' if start + _EXCERPT < len(text) else ''}"
    return {
        "parts": pattern.split(excerpt if is_cut else text),
        "whole": pattern.split(text) if is_cut else None,
        "picture": example.picture and f"data:image/jpeg;base64,{base64.b64encode(example.picture).decode()}",
    }
