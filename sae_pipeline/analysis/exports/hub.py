"""Uploading SAEs to the Hugging Face hub, each in a folder of its name, as SAELens's `from_pretrained` wants it."""

import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from sae_pipeline.analysis.exports import card
from sae_pipeline.analysis.exports.checkpoints import prepare_for_saelens
from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.analysis.features.reader import Features
from sae_pipeline.config import user_code
from sae_pipeline.config.activations import PIXELS
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import save_sae
from sae_pipeline.engine.hub.urls import is_published
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError, PipelineError, first_line
from sae_pipeline.models.provenance import IMPORTED, provenances

LOCAL = "(a local folder)"
_CARD = "README.md"
_WITH_TEXT = (schemas.LABELS, schemas.EXAMPLES)


class Upload(NamedTuple):
    name: str
    sae: Sae
    metrics: dict[str, Any]
    rows: int
    """Of its training."""
    data: dict[str, str]
    """The URLs of those sources that are on the hub."""
    features: Features | None
    """Only if their text is to be published."""


def publish(uploads: list[Upload], repository: str, model: str | None, *, public: bool) -> list[str]:
    """In one commit. `model` is the hub's name for a local one. Returns what the user should know, and the URL last."""
    api = HfApi()
    notes = []
    sections = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        limits = [_write(each, Path(scratch, each.name), model) for each in uploads]
        with _hub_errors(repository):
            url = api.create_repo(repository, private=not public, exist_ok=True)
            repository = url.repo_id
            is_private = api.repo_info(repository).private
            present = api.list_repo_files(repository)
            if not is_private and not public:
                raise ConfigError(f"{repository} is public, so nothing was uploaded. Add --public, or name another.")
            old = Path(api.hf_hub_download(repository, _CARD)).read_text("utf-8") if _CARD in present else None
        for each, limit in zip(uploads, limits, strict=True):
            facts = {"metrics": each.metrics, "rows": each.rows, "data": each.data, "examples": each.features}
            sections[each.name] = card.section(each.name, repository, each.sae, facts, limit)
            notes += [f"{each.name}: {limit}"] if limit else []
        sources = [source for each in uploads for source in provenances(each.sae.metadata).values()]
        models = list(dict.fromkeys(source.model for source in sources if "@" in source.identity))
        (folder / _CARD).write_text(card.merged(old, sections, models), "utf-8")
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        outdated = {f"{each.name}/{name}" for each in uploads for name in _WITH_TEXT} & {*present} - {*files}
        operations = [*map(CommitOperationAdd, files, files.values()), *map(CommitOperationDelete, sorted(outdated))]
        with _hub_errors(repository), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "It seems that you are about to commit a data file")
            api.create_commit(repository, operations, commit_message=f"Upload {', '.join(sections)}"[:200])  # type: ignore[arg-type]
    if public and is_private:
        notes.append(f"{repository} was private, and stays so. Make it public in its settings.")
    return [*notes, f"{url} ({'private' if is_private else 'public'})"]


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:  # the HTTP client has its own kinds
        raise ConfigError(
            f"The hub did not take {repository}: {first_line(error)}. Check the name and the network, and run "
            "`hf auth login` with a token that may write."
        ) from error


def _write(upload: Upload, folder: Path, model: str | None) -> str | None:
    """Returns what SAELens will not be able to do with it."""
    limit = prepare_for_saelens(upload.sae)
    _drop_local_names(upload.sae.metadata, model)
    save_sae(upload.sae, folder)
    if upload.metrics:  # the rest names files and tokens
        numbers = {key: value for key, value in upload.metrics.items() if isinstance(value, int | float)}
        durable.write_json(folder / "metrics.json", numbers | {"split": upload.metrics.get("split")})
    if upload.features:
        tables.write(
            upload.features.table.select(["feature", "label", "score", "reliable", "density"]), folder / schemas.LABELS
        )
        examples = tables.read(upload.features._artifact.checked(schemas.EXAMPLES))
        tables.write(examples.select(["feature", "group", "activation", "token", "text"]), folder / schemas.EXAMPLES)
    if any(each.model == LOCAL for each in provenances(upload.sae.metadata).values()):
        limit = limit or "Its model is a local one, so `attach` and SAELens must be given that model."
    return limit


def _drop_local_names(metadata: dict[str, Any], model: str | None) -> None:
    for name, record in metadata.get("sources", {}).items():
        if record["kind"] == IMPORTED:
            metadata["sources"][name] = {"kind": IMPORTED}
            continue
        own = {} if record["model"] == PIXELS or user_code.is_reference(record["model"]) else {"model": "identity"}
        record["weights"] = record["weights"] and LOCAL
        for keys, names in ((record, own), (record["text"], {"tokenizer": "tokenizer_identity"})):
            for key, identity in names.items():
                if key in keys and "@" not in keys[identity]:
                    keys |= {key: model, identity: f"{model}@"} if model else {key: LOCAL}
    foreign = metadata.get("foreign")
    if foreign and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", foreign["model"] or ""):
        foreign["model"] = model
    for keys, key in ((metadata, "checkpoint"), (metadata.get("lineage", {}), "init_from")):
        if key in keys and not is_published(keys[key]):
            keys[key] = LOCAL
