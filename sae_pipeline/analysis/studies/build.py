"""Building the findings of `studies/<name>`."""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow

from sae_pipeline.analysis.details import StudyDetails
from sae_pipeline.analysis.features import tables
from sae_pipeline.analysis.studies.baselines import explained_by_each
from sae_pipeline.analysis.studies.changes import Changes, note_changes
from sae_pipeline.analysis.studies.documents import Documents
from sae_pipeline.analysis.studies.examples import Illustration, illustrate
from sae_pipeline.analysis.studies.findings import Finding, Halves, directions_of, find
from sae_pipeline.analysis.studies.label_check import Reader, check_labels
from sae_pipeline.datasets.details import DatasetDetails
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.draft import Draft

FINDINGS = "findings.parquet"
_SCHEMA = pyarrow.schema(
    {
        "feature": pyarrow.int32(),
        "label": pyarrow.string(),
        "group": pyarrow.string(),
        "effect": pyarrow.float64(),
        "low": pyarrow.float64(),
        "high": pyarrow.float64(),
        "p": pyarrow.float64(),
        "confirmed": pyarrow.bool_(),
        "features": pyarrow.list_(pyarrow.int32()),
        "thresholds": pyarrow.list_(pyarrow.float32()),
        "label_p": pyarrow.float64(),
        "change": pyarrow.string(),
    }
)


class Result(NamedTuple):
    halves: Halves
    confirmed: list[tuple[Finding, Illustration]]
    misnamed: list[tuple[Finding, Illustration]]
    """They held, but not from their labels alone."""
    unconfirmed: list[Finding]
    explained: dict[str, float]
    changes: Changes | None
    reader: str | None
    """The chat model that checked the labels."""
    notes: list[str]


def build_findings(
    draft: Draft,
    documents: Documents,
    halves: Halves,
    sae: Sae,
    features: pyarrow.Table,
    open_reader: Callable[[], Reader] | None,
    runtime: Runtime,
) -> Result:
    """`features` has each one's id and label."""
    findings = find(documents, halves, sae, features)
    held = [each for each in findings if each.held]
    named = [each for each in held if each.name]
    reader = open_reader() if open_reader and named else None
    if reader:
        check_labels(named, documents, halves, reader, runtime)
    confirmed = [each for each in held if each.confirmed]
    changes = note_changes(draft, confirmed, halves.count, features["id"].to_pylist(), directions_of(sae))
    explained = explained_by_each(documents, halves, sae, findings)

    rows = [_row(each) for each in sorted(findings, key=lambda each: not each.confirmed)]
    tables.write(pyarrow.Table.from_pylist(rows, _SCHEMA), draft.folder / FINDINGS)
    notes = list(halves.question.notes)
    for corpus in (each for each in documents.corpora if each.without_rows):
        notes.append(
            f"Left out: {corpus.without_rows:,} of {corpus.name} whose activations are not stored, as with "
            "`max_rows` or `cache: false`."
        )
    for corpus in documents.corpora:
        if corpus.config.cap or DatasetDetails.of(corpus.dataset.artifact).is_partial:
            notes.append(
                f"A cap limits what was read of {corpus.name}, so documents, or parts of long ones, may be missing."
            )
    draft.manifest.warnings += notes
    draft.manifest.work = {"computed": halves.count, "reused": 0}
    StudyDetails(
        documents=halves.count,
        distinct=halves.distinct,
        tested=len(findings),
        confirmed=len(confirmed),
        explained=explained,
        strongest=[f"{each.group}: {each.label}" for each in confirmed[:5]],
    ).add_to(draft.manifest)

    illustrated = list(zip(held, illustrate(held, documents, halves), strict=True))
    return Result(
        halves,
        confirmed=[pair for pair in illustrated if pair[0].confirmed],
        misnamed=[pair for pair in illustrated if not pair[0].confirmed],
        unconfirmed=[each for each in findings if not each.held],
        explained=explained,
        changes=changes,
        reader=reader.name if reader else None,
        notes=notes,
    )


def _row(finding: Finding) -> dict[str, object]:
    return finding.effect._asdict() | {
        "feature": finding.pattern.features[0],
        "label": finding.label,
        "group": finding.group,
        "confirmed": finding.confirmed,
        "features": finding.pattern.features,
        "thresholds": finding.pattern.thresholds,
        "label_p": finding.label_effect.p if finding.label_effect else None,
        "change": finding.change,
    }
