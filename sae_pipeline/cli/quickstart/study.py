"""The study that `explain` asks for."""

import re
import unicodedata
from pathlib import Path

from ruamel.yaml import YAML

from sae_pipeline.analysis.studies.documents import ColumnReader
from sae_pipeline.cli.quickstart.data import GivenData
from sae_pipeline.cli.quickstart.request import Request
from sae_pipeline.config.loading import load_project
from sae_pipeline.config.studies import FOLDER
from sae_pipeline.datasets.published_splits import PublishedSplits
from sae_pipeline.engine.store import durable


def study_name(column: str) -> str:
    """The column's, as far as an asset's name can hold it."""
    unaccented = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode()
    return re.sub(r"\W+", "_", unaccented).strip("_")[:100] or "study"


def check_column(data: GivenData, column: str) -> None:
    """Raises what the study would, before anything is embedded."""
    splits = PublishedSplits([file.listed.path for file in data.files])
    reader = ColumnReader(column, "--by")
    for file, entry in data.entries():
        reader.add(entry.columns, splits.label_of(file.listed.path) if column == FOLDER else None)
    reader.question()


def add_study(file: Path, request: Request) -> str:
    """Returns its name. A project that lacks it gets it, and keeps its comments."""
    assert request.by
    project = load_project(file)
    for name in (name for name, study in project.studies.items() if study.by == request.by):
        return name
    check_column(GivenData(request.data, request.text, beside=request.by), request.by)
    name = study_name(request.by)
    while name in project.studies:
        name += "_"
    yaml = YAML()
    yaml.width = 10_000
    settings = yaml.load(file)
    settings["studies"] = settings.get("studies") or {}
    settings["studies"][name] = {"sae": next(iter(project.saes)), "by": request.by}
    temporary = durable.sibling(file)
    yaml.dump(settings, temporary)
    temporary.replace(file)
    return name
