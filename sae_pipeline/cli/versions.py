"""The commands that list, protect and restore an SAE's versions."""

from typing import Annotated, Any

import typer

from sae_pipeline.cli.options import ProjectFile
from sae_pipeline.config.finding import existing_project
from sae_pipeline.dictionary.training.records import has_rows_made_alike
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.maintenance import disk_use, stored_keys
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.retention import is_kept, set_kept
from sae_pipeline.engine.tables import table_lines
from sae_pipeline.errors import ConfigError, suggest
from sae_pipeline.stages import pipeline_of
from sae_pipeline.stages.saes.versions import Version, restore_version, rows_of, versions_of

_ALWAYS_SHOWN = ("architecture", "latents", "k")
VersionName = Annotated[str | None, typer.Option("--version", help="As `sae-pipeline status` lists it.")]


def status(project: ProjectFile = None) -> None:
    """List each SAE's versions, with date, settings, FVU and size, and what the store takes on disk."""
    pipeline = pipeline_of(existing_project(project))
    in_project = [f"saes/{name}" for name in pipeline.project.saes]
    for key in dict.fromkeys([*in_project, *pipeline.store.keys("saes")]):
        versions = versions_of(pipeline.store, key)
        if key in in_project or versions:
            print(key.removeprefix("saes/") + ("" if key in in_project else " (not in this project file)"))
            print(*_version_lines(versions) if versions else ["  not trained yet"], "", sep="\n")
    by_stage = disk_use(pipeline)
    shares = ", ".join(f"{stage} {format_bytes(size)}" for stage, size in by_stage.items() if size)
    total = f"{pipeline.store.root} takes {format_bytes(sum(by_stage.values()))}"
    print(f"{total}: {shares}." if shares else f"{total}.")


def _version_lines(versions: list[Version]) -> list[str]:
    """With the main settings, and any in which the versions differ."""
    keys = dict.fromkeys([*_ALWAYS_SHOWN, *(key for version in versions for key in version.settings)])
    first = versions[0].settings
    shown = [
        key
        for key in keys
        if key in _ALWAYS_SHOWN or any(each.settings.get(key) != first.get(key) for each in versions)
    ]
    rows = []
    for version in versions:
        settings = ", ".join(f"{key} {version.settings[key]}" for key in shown if key in version.settings)
        marks = [mark for mark, holds in (("current", version.is_current), ("kept", version.is_kept)) if holds]
        if marks:
            settings += f"  ({', '.join(marks)})"
        date = f"{version.trained:%Y-%m-%d %H:%M}"
        rows.append((version.name, date, version.how, f"FVU {version.fvu:.3f}", format_bytes(version.size), settings))
    return [f"  {line}" for line in table_lines(rows, right=[4])]


def restore(
    name: Annotated[str, typer.Argument(help="An SAE's name.")],
    project: ProjectFile = None,
    version: VersionName = None,
) -> None:
    """Make an earlier version of an SAE the current one: by default, the training before."""
    pipeline = pipeline_of(existing_project(project))
    key = _keys(pipeline, name.removeprefix("saes/"))[0]
    if name in pipeline.project.sweeps:
        raise ConfigError(f"{name} is several SAEs. Name one, such as {key.removeprefix('saes/')}.")
    restored = restore_version(pipeline.store, key, version, Runtime().log)
    print(f"Restored {key} to the version {restored.folder.name}. The one that it replaces stays in the store.")
    if key not in pipeline.graph:
        return
    node = pipeline.graph[key]
    memmaps = _published_memmaps(pipeline, key)
    edits = _edits(restored.manifest.config, node.settings)
    if edits:
        print(f"It has other settings than {pipeline.project.file}, so the next build would replace it.")
        print(f"To keep it, go back to its settings there: {edits}.")
    elif memmaps and not has_rows_made_alike(restored, memmaps):
        made_by = ", ".join(f"{name} {value}" for name, value in rows_of(restored).items()) or "another width"
        print(f"It was trained on another kind of rows ({made_by}), so the next build would replace it.")
        print(f"To keep it, go back to its activation set in {pipeline.project.file}.")
    elif not make_plan(pipeline).causes.keys().isdisjoint(node.parents):
        print("Its data has changed since the last build, so the next build would train again.")
        print("To keep it on the new data, build first and restore it then.")
        return
    print("`sae-pipeline build` then brings back its evaluation, features, labels and report.")


def _published_memmaps(pipeline: Pipeline, key: str) -> dict[str, Artifact]:
    sites = pipeline.project.saes[key.removeprefix("saes/")].sites
    found = {site: memmap for site in sites if (memmap := pipeline.store.current(f"memmaps/{site}"))}
    return found if len(found) == len(sites) else {}


def _edits(restored: dict[str, Any], in_file: dict[str, Any]) -> str:
    changed = [key for key in dict.fromkeys([*restored, *in_file]) if restored.get(key) != in_file.get(key)]
    return ", ".join(f"`{key}: {restored[key]}`" if key in restored else f"no `{key}`" for key in changed)


def keep(
    name: Annotated[str, typer.Argument(help="An SAE, a sweep, or any asset's key, such as reports/NAME.")],
    project: ProjectFile = None,
    version: VersionName = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let it be removed again.")] = False,
) -> None:
    """Protect a version, by default the current one, from retraining and from gc, for good."""
    pipeline = pipeline_of(existing_project(project))
    for key in _keys(pipeline, name):
        print(f"{'No longer keeping' if undo else 'Keeping'} {set_kept(pipeline.store, key, version, kept=not undo)}")
        for path in pipeline.store.earlier_versions(key):
            state = "earlier, kept" if is_kept(path) else "earlier"
            print(f"  {state}: {path}")


def _keys(pipeline: Pipeline, name: str) -> list[str]:
    """Those that an asset's key, an SAE's name or a sweep's name stands for."""
    known = [*pipeline.graph, *stored_keys(pipeline)]
    if "/" in name:
        keys = [name]
        choices = known
    else:
        keys = [f"saes/{each}" for each in pipeline.project.sweeps.get(name, [name])]
        choices = [key.removeprefix("saes/") for key in known if key.startswith("saes/")]
    if keys[0] not in known:
        raise ConfigError(f"There is no {keys[0]}. {suggest(name, dict.fromkeys(choices))}")
    return keys
