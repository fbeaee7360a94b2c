"""The commands that look after a store."""

from typing import Annotated

import typer

from sae_pipeline.cli.options import ProjectFile
from sae_pipeline.config.finding import existing_project
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import StoreError
from sae_pipeline.stages import pipeline_of


def verify(project: ProjectFile = None) -> None:
    """Check every stored byte. The next build repairs what this finds."""
    from sae_pipeline.engine.pipeline import maintenance

    loaded = existing_project(project)
    if not loaded.store_path.is_dir():
        raise StoreError(f"There is no store at {loaded.store_path}. Build the project first, or mount the store.")
    faults = list(maintenance.verify(pipeline_of(loaded), Runtime()))
    if faults:
        print(*faults, "Materialize '*' to repair these.", sep="\n")
        raise typer.Exit(1)
    print("Every artifact is sound.")


def gc(
    project: ProjectFile = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Also remove SAEs that left the project.")] = False,
) -> None:
    """Free what nothing refers to. Raw and imported data are never touched."""
    from sae_pipeline.engine.pipeline.maintenance import collect_garbage

    garbage = collect_garbage(pipeline_of(existing_project(project)), dry_run=dry_run, checkpoints=checkpoints)
    print(
        *garbage.paths,
        *garbage.notes,
        f"{'Would free' if dry_run else 'Freed'} {format_bytes(garbage.size)}.",
        sep="\n",
    )
