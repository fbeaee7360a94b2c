"""The commands that look after a store."""

from typing import Annotated

import typer

from sae_pipeline.cli.options import ProjectFile
from sae_pipeline.config.finding import current_project
from sae_pipeline.errors import ConfigError, StoreError, suggest
from sae_pipeline.runtime import Runtime, format_bytes
from sae_pipeline.stages import pipeline_of


def verify(project: ProjectFile = None) -> None:
    """Check every stored byte. The next build repairs what this finds."""
    from sae_pipeline.pipeline import maintenance

    loaded = current_project(project)
    if not loaded.store_path.is_dir():
        raise StoreError(f"There is no store at {loaded.store_path}. Build the project first, or mount the store.")
    if faults := list(maintenance.verify(pipeline_of(loaded), Runtime())):
        print(*faults, "Materialize '*' to repair these.", sep="\n")
        raise typer.Exit(1)
    print("Every artifact is sound.")


def gc(
    project: ProjectFile = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Also remove SAEs that left the project.")] = False,
) -> None:
    """Free what nothing refers to. Raw and imported data are never touched."""
    from sae_pipeline.pipeline.maintenance import collect_garbage

    garbage = collect_garbage(pipeline_of(current_project(project)), dry_run=dry_run, checkpoints=checkpoints)
    print(
        *garbage.paths,
        *garbage.notes,
        f"{'Would free' if dry_run else 'Freed'} {format_bytes(garbage.size)}.",
        sep="\n",
    )


def keep(
    name: Annotated[str, typer.Argument(help="An SAE, a sweep, or any asset's key, such as reports/NAME.")],
    project: ProjectFile = None,
    version: Annotated[str | None, typer.Option(help="A folder under .versions/. Default: the current one.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let it be removed again.")] = False,
) -> None:
    """Protect a version from retraining and from gc, for good."""
    from sae_pipeline.pipeline.maintenance import stored_keys
    from sae_pipeline.store.retention import is_kept, set_kept

    pipeline = pipeline_of(current_project(project))
    known = [*pipeline.graph, *stored_keys(pipeline)]
    keys = [name] if "/" in name else [f"saes/{each}" for each in pipeline.project.sweeps.get(name, [name])]
    if keys[0] not in known:
        names = dict.fromkeys(
            key if "/" in name else key[5:] for key in known if "/" in name or key.startswith("saes/")
        )
        raise ConfigError(f"There is no {keys[0]}. {suggest(name, names)}")
    for key in keys:
        print(f"{'No longer keeping' if undo else 'Keeping'} {set_kept(pipeline.store, key, version, kept=not undo)}")
        for path in pipeline.store.earlier_versions(key):
            print(f"  earlier{', kept' * is_kept(path)}: {path}")
