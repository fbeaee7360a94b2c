"""The commands that copy a store to and from a URL."""

from typing import TYPE_CHECKING, Annotated

import typer

from sae_pipeline.cli.options import ProjectFile, Select
from sae_pipeline.config.finding import existing_project
from sae_pipeline.engine.hub.urls import HubAddress
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.ownership import check_not_shared, check_paths
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError, first_line
from sae_pipeline.stages import pipeline_of

if TYPE_CHECKING:
    from sae_pipeline.engine.copies.pushing import Copied

Url = Annotated[str, typer.Argument(help="A folder, or an fsspec URL such as s3://bucket/project.")]
_MOST_NOTES = 20


def push(url: Url, project: ProjectFile = None, select: Select = "*") -> None:
    """Copy the finished assets to a URL. Only what is missing is sent, and nothing there is replaced."""
    from sae_pipeline.engine.copies import pushing
    from sae_pipeline.engine.copies.bucket import Bucket

    pipeline = pipeline_of(existing_project(project))
    _refuse_public_repository(url)
    bucket = Bucket(url, "push")
    _print(pushing.push(pipeline.store, _keys(pipeline, select), bucket, Runtime().log), "Pushed", f"to {bucket.shown}")


def pull(url: Url, project: ProjectFile = None, select: Select = "*") -> None:
    """Bring pushed assets into this project's store. Nothing that was built here is lost."""
    from sae_pipeline.engine.copies.bucket import Bucket
    from sae_pipeline.engine.copies.pulling import Puller

    pipeline = pipeline_of(existing_project(project))
    keys = _keys(pipeline, select)
    bucket = Bucket(url, "pull")
    puller = Puller(pipeline.store, bucket, Runtime().log)
    check_paths(pipeline)
    check_not_shared(pipeline)
    pipeline.store.mark(pipeline.project.file)
    puller.pull_pins()
    puller.pull(keys)
    unknown = sorted({version.key for version in puller.there.versions} - pipeline.graph.keys())
    puller.copied.notes += [f"{key} is not in {pipeline.project.file.name}, so it was left there." for key in unknown]
    _print(puller.copied, "Pulled", f"from {bucket.shown}")


def _keys(pipeline: Pipeline, select: str) -> list[str]:
    if select == "*":  # which needs no Dagster
        return list(pipeline.graph)
    from sae_pipeline.orchestration.assembly import selected_keys

    return selected_keys(pipeline, select)


def _refuse_public_repository(url: str) -> None:
    """A store holds the data itself, and examples that quote it."""
    address = HubAddress.parse(url)
    if address is None:
        return
    from huggingface_hub import HfApi

    kind, name, _, _ = address
    try:
        is_private = HfApi().repo_info(name, repo_type=kind).private
    except Exception as error:  # the hub's and the network's own kinds
        raise ConfigError(f"push: cannot find {name} ({first_line(error)}). Create it as a private one.") from None
    if not is_private:
        raise ConfigError(
            f"push: {name} is public, and a store holds your data. Push to a private repository, or share one SAE "
            "with `sae-pipeline publish`."
        )


def _print(copied: "Copied", verb: str, where: str) -> None:
    for note in copied.notes[:_MOST_NOTES]:
        print(note)
    if copied.notes[_MOST_NOTES:]:
        print(f"There are {len(copied.notes) - _MOST_NOTES} more such notes.")
    if copied.keys or copied.size:
        count = len(copied.keys)
        print(
            f"{verb} {count} {'asset' if count == 1 else 'assets'} {where}: {format_bytes(copied.size)} were missing."
        )
    else:
        print(f"Nothing was missing, so nothing was copied {where}.")
