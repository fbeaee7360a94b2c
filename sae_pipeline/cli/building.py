"""The commands that write, plan and build a project."""

import shutil
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sae_pipeline.cli.options import Device, ProjectFile, Select
from sae_pipeline.cli.results import print_results
from sae_pipeline.config.finding import current_project, demo_project, existing_project
from sae_pipeline.config.project import Project
from sae_pipeline.engine.tables import table_lines
from sae_pipeline.errors import ConfigError, PipelineError
from sae_pipeline.stages import pipeline_of

Kind = StrEnum("Kind", ["text", "images"])


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a commented project for your own folders."""
    if (folder / "sae.yaml").exists():
        raise ConfigError(f"{folder / 'sae.yaml'} exists already. Edit it, or choose another folder.")
    for name in ("text", "images"):
        (folder / "data" / name).mkdir(parents=True, exist_ok=True)
    for name in ("sae.yaml", "workspace.yaml"):
        if not (folder / name).exists():
            shutil.copyfile(Path(__file__).parent / "starter" / name, folder / name)
    print(f"Wrote {folder / 'sae.yaml'}. Put text files in {folder / 'data' / 'text'}, then from {folder} run one of:")
    print("  sae-pipeline build\n  dagster dev\n  dagster asset materialize --select '*' -m sae_pipeline")


def build(
    project: ProjectFile = None,
    select: Select = "*",
    device: Device = "auto",
    workers: Annotated[int, typer.Option(min=0, help="Threads that tokenize and decode. 0 uses every core.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Build from nothing, even what is up to date.")] = False,
) -> None:
    """Materialize the assets one after another in this process, with a short log."""
    build_and_print(current_project(project), select, device, workers, force)


def demo(device: Device = "auto") -> None:
    """Train SAEs on a language model and a vision model, with no data from you, under ./sae-demo/."""
    build_and_print(demo_project(), "*", device, 0, False)


def build_and_print(
    project: Project, select: str, device: str, workers: int, force: bool, *, is_planned: bool = False
) -> None:
    from sae_pipeline.orchestration.assembly import home_instance, run_in_process

    instance = home_instance()  # so that the UI shows this run
    print_results(
        project, run_in_process(pipeline_of(project), select, device, workers, force, instance, is_planned=is_planned)
    )


def plan(
    project: ProjectFile = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also run a few steps, to give the time.")] = False,
    device: Device = "auto",
) -> None:
    """Print what would be rebuilt and why, with estimates of tokens, disk and device memory."""
    print_plan(existing_project(project), device, measure)


def print_plan(project: Project, device: str, measure: bool = False, shorten: bool = False) -> bool:
    """Returns whether there is anything to do."""
    from sae_pipeline.engine.pipeline.disk import check_disk
    from sae_pipeline.engine.pipeline.plan import make_plan
    from sae_pipeline.engine.pipeline.printout import plan_lines

    found = make_plan(pipeline_of(project))
    estimates = found.estimates(device, measure=measure)
    for line in plan_lines(found, estimates, shorten=shorten):
        print(line, flush=True)
    if found.errors:
        raise PipelineError("\n".join(list(dict.fromkeys(found.errors.values()))[:10]))
    check_disk(found, estimates, found.reasons)
    return bool(found.reasons or found.failing)


def sites(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, module:factory or pixels.")],
    kind: Annotated[Kind | None, typer.Option(help="What to feed it. Found from the model by default.")] = None,
    resolution: Annotated[int | None, typer.Option(min=1, help="The image size to feed it.")] = None,
    revision: Annotated[str | None, typer.Option(help="The hub revision.")] = None,
    unfolded: Annotated[bool, typer.Option("--all", help="Give each layer its own lines.")] = False,
) -> None:
    """List the modules that can be hooked, with their widths. No weights are downloaded."""
    from sae_pipeline.config.activations import HarvestedSet, Site
    from sae_pipeline.models.adapter import ModelSpec
    from sae_pipeline.models.listing import fold, list_sites

    config = HarvestedSet(dataset="sample", model=model, sites={"any": Site(module="any")})
    identity = "" if Path(model).expanduser().is_dir() else f"{model}@{revision or ''}"
    found = list_sites(ModelSpec(config, identity, Path.cwd(), "sites", kind or "", {}, resolution))
    found = found if unfolded else fold(found)
    rows = [("module", "width", "output", "type")]
    for module, width, shape, name, layers in found:
        is_range = layers and list(layers) == list(range(layers[0], layers[-1] + 1))
        if is_range:
            numbers = f"{layers[0]}-{layers[-1]}"
        else:
            numbers = ", ".join(map(str, layers))
        rows.append((module, str(width), str(shape), f"{name}  (* = {numbers})" if numbers else name))
    print(*table_lines(rows, right=[1]), sep="\n")
