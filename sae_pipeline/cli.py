"""The `sae-pipeline` command. Each subcommand imports what it needs, so that `--help` is quick."""

import json
import logging
import shutil
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sae_pipeline import api
from sae_pipeline.config.project import Project
from sae_pipeline.demo import current_project, demo_project, prepare
from sae_pipeline.errors import ConfigError, PipelineError, StoreError, suggest
from sae_pipeline.runtime import Runtime, format_bytes
from sae_pipeline.store.store import Store

app = typer.Typer(help="From raw folders to trained sparse autoencoders.", no_args_is_help=True, add_completion=False)
ProjectFile = Annotated[Path | None, typer.Option("--project", "-p", help="Default: $SAE_PROJECT, else ./sae.yaml.")]
Device = Annotated[str, typer.Option(envvar="SAE_DEVICE", help="auto, cuda, cuda:N, mps or cpu.")]
Checkpoint = Annotated[Path, typer.Argument(help="A checkpoint's folder, such as artifacts/saes/NAME.")]
ExportFormat = StrEnum("ExportFormat", ["sparsify", "saelens"])
CodeFormat = StrEnum("CodeFormat", ["sparse", "msae"])
Split = StrEnum("Split", ["all", "train", "val"])
Kind = StrEnum("Kind", ["text", "images"])


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a commented project for your own folders."""
    if (folder / "sae.yaml").exists():
        raise ConfigError(f"{folder / 'sae.yaml'} exists already. Edit it, or choose another folder.")
    for name in ("text", "images"):
        (folder / "data" / name).mkdir(parents=True, exist_ok=True)
    for name in ("sae.yaml", "workspace.yaml"):
        if not (folder / name).exists():
            shutil.copyfile(Path(__file__).with_name("starter") / name, folder / name)
    print(f"Wrote {folder / 'sae.yaml'}. Put text files in {folder / 'data' / 'text'}, then from {folder} run one of:")
    print("  sae-pipeline build\n  dagster dev\n  dagster asset materialize --select '*' -m sae_pipeline")


@app.command()
def build(
    project: ProjectFile = None,
    select: Annotated[str, typer.Option(help="Dagster's syntax, such as '*saes/NAME'.")] = "*",
    device: Device = "auto",
    workers: Annotated[int, typer.Option(min=0, help="Threads that tokenize and decode. 0 uses every core.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Build from nothing, even what is up to date.")] = False,
) -> None:
    """Materialize the assets one after another in this process, with a short log."""
    _build(current_project(project), select, device, workers, force)


@app.command()
def demo(device: Device = "auto") -> None:
    """Train SAEs on a language model and a vision model, with no data from you, under ./sae-demo/."""
    _build(demo_project(), "*", device, 0, False)


def _build(project: Project, select: str, device: str, workers: int, force: bool) -> None:
    from sae_pipeline.orchestration.assembly import home_instance, run_in_process

    instance = home_instance()  # so that the UI shows this run
    built, store = run_in_process(project, select, device, workers, force, instance), Store(project.store_path)
    for name in (name for name in project.saes if f"saes/{name}" in built):
        judged = store.require(f"evals/{name}" if f"evals/{name}" in built else f"saes/{name}")
        fvu, pca, l0 = (judged.details["metrics"][key] for key in ("fvu", "pca_fvu", "l0"))
        split = "held-out" if store.require(f"saes/{name}").manifest.counts["val"] else "training"
        print(f"\n{name}: {split} FVU {fvu:.3f} (PCA {pca:.3f}) at L0 {l0:.0f}")
        print(f"  checkpoint: {built[f'saes/{name}']}")
        if report := built.get(f"reports/{name}"):
            print(f"  report:     {report / 'index.html'}")
    for name in (name for name in project.sweeps if f"reports/{name}" in built):
        print(f"\n{name}: the sweep is compared in {built[f'reports/{name}'] / 'index.html'}")


@app.command()
def plan(project: ProjectFile = None) -> None:
    """Print what would be rebuilt and why, with estimates of rows and disk."""
    from sae_pipeline.planning.estimates import estimate
    from sae_pipeline.planning.plan import make_plan

    loaded = current_project(project)
    prepare(loaded)
    found = make_plan(loaded)
    estimates = estimate(loaded, found)
    for key, reason in found.reasons.items():
        rows, size, _ = estimates[key]
        amounts = ", ".join(filter(None, [f"{rows:,} rows" if rows else "", format_bytes(size) if size else ""]))
        print(f"{key:<{max(map(len, found.reasons))}}  {reason}{amounts and f' (about {amounts})'}")
    if found.errors:
        raise PipelineError("\n".join(found.errors.values()))
    if not found.reasons:
        return print("Everything is up to date.")
    disk = next(folder for folder in (loaded.store_path, *loaded.store_path.parents) if folder.exists())
    total, free = sum(estimates[key].size or 0 for key in found.reasons), shutil.disk_usage(disk).free
    print(f"\n{len(found.reasons)} to build: about {format_bytes(total)} before reuse, with {format_bytes(free)} free.")


@app.command()
def sites(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, module:factory or pixels.")],
    kind: Annotated[Kind | None, typer.Option(help="What to feed it. Found from the model by default.")] = None,
    resolution: Annotated[int | None, typer.Option(min=1, help="The image size to feed it.")] = None,
    revision: Annotated[str | None, typer.Option(help="The hub revision.")] = None,
) -> None:
    """List the modules that can be hooked, with their widths."""
    from sae_pipeline.config.activations import HarvestedSet, Site
    from sae_pipeline.models.listing import list_sites
    from sae_pipeline.models.subject import ModelSpec

    config = HarvestedSet(dataset="sample", model=model, sites={"any": Site(module="any")})
    identity = "" if Path(model).expanduser().is_dir() else f"{model}@{revision or ''}"
    found = list_sites(ModelSpec(config, identity, Path.cwd(), "sites", kind or "", {}, resolution))
    column = max(len(site.module) for site in found)
    print(f"{'module':<{column}}  {'width':>6}  {'output':<16}  type")
    for site in found:
        print(f"{site.module:<{column}}  {site.width:>6}  {site.shape!s:<16}  {site.type}")


@app.command()
def export(
    checkpoint: Checkpoint,
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    form: Annotated[ExportFormat, typer.Option("--format", help="The library that will load it.")],
) -> None:
    """Write a checkpoint for another library."""
    from sae_pipeline.sae.checkpoint import CONFIG, save_sae, write_tensors
    from sae_pipeline.sae.foreign import SPARSIFY_WEIGHTS, sparsify_form

    sae = api.load_sae(checkpoint)
    if (output / CONFIG).exists():
        raise ConfigError(f"{output} holds a checkpoint already. Choose another folder.")
    if form == ExportFormat.saelens:
        save_sae(sae, output)
    else:
        description, tensors = sparsify_form(sae)
        output.mkdir(parents=True, exist_ok=True)
        write_tensors(output / SPARSIFY_WEIGHTS, tensors)
        (output / CONFIG).write_text(json.dumps(description, indent=1) + "\n")
    print(output)


@app.command()
def encode(
    checkpoint: Checkpoint,
    memmaps: Annotated[Path, typer.Argument(help="The rows, such as artifacts/memmaps/SET/SITE.")],
    output: Annotated[Path, typer.Argument(help="The file to write, or for msae the start of both files' names.")],
    form: Annotated[CodeFormat, typer.Option("--format", help="A SciPy matrix, or dense arrays.")] = CodeFormat.sparse,
    split: Annotated[Split, typer.Option(help="`all` keeps an imported array in its own order.")] = Split.all,
    device: Device = "auto",
) -> None:
    """Write the codes of every row of a data set."""
    from sae_pipeline.activations.reader import Activations
    from sae_pipeline.evaluation.encode import write_msae, write_sparse
    from sae_pipeline.orchestration.devices import candidates
    from sae_pipeline.store.artifact import Artifact

    rows = Activations(Artifact(memmaps), None if split == Split.all else split)
    sae = api.load_sae(checkpoint, next(iter(candidates(device))))
    print(*(write_sparse if form == CodeFormat.sparse else write_msae)(sae, rows, output, Runtime()), sep="\n")


@app.command()
def verify(project: ProjectFile = None) -> None:
    """Check every stored byte. The next build repairs what this finds."""
    from sae_pipeline.planning import maintenance

    loaded = current_project(project)
    if not loaded.store_path.is_dir():
        raise StoreError(f"There is no store at {loaded.store_path}. Build the project first, or mount the store.")
    if faults := list(maintenance.verify(loaded, Runtime())):
        print(*faults, "Materialize '*' to repair these.", sep="\n")
        raise typer.Exit(1)
    print("Every artifact is sound.")


@app.command()
def gc(
    project: ProjectFile = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Also remove SAEs that left the project.")] = False,
) -> None:
    """Free what nothing refers to. Raw and imported data are never touched."""
    from sae_pipeline.orchestration.steps import versions_to_keep
    from sae_pipeline.planning.maintenance import collect_garbage

    loaded = current_project(project)
    garbage = collect_garbage(
        loaded, lambda key: versions_to_keep(loaded, key), dry_run=dry_run, checkpoints=checkpoints
    )
    print(
        *garbage.paths,
        *garbage.notes,
        f"{'Would free' if dry_run else 'Freed'} {format_bytes(garbage.size)}.",
        sep="\n",
    )


@app.command()
def join(
    name: Annotated[str, typer.Argument(help="The SAE's name.")],
    node: Annotated[int, typer.Option(min=1, help="This machine's number. The one that runs the step is 0.")],
    project: ProjectFile = None,
    device: Device = "auto",
) -> None:
    """Add this machine's devices to an SAE that trains on several machines."""
    from sae_pipeline.orchestration.devices import lease
    from sae_pipeline.store.durable import read_json
    from sae_pipeline.training.launch import JOB, run_ranks
    from sae_pipeline.training.loop import Job

    loaded, runtime = current_project(project), Runtime()
    if name not in loaded.saes:
        raise ConfigError(f"There is no SAE {name!r}. {suggest(name, loaded.saes)}")
    if node >= (nodes := loaded.saes[name].cluster.nodes):
        raise ConfigError(f"saes.{name}.cluster.nodes is {nodes}, so --node must be below that.")
    runtime.log.info(f"Waiting for the step saes/{name} to start")
    work = Store(loaded.store_path).work(f"saes/{name}")
    while not (found := next(filter(None, map(read_json, work.glob(f"run-*/{JOB}"))), None)):
        time.sleep(1)
    job = Job.model_validate(found)
    with lease(device, job.config.devices, work / f"node-{node}", runtime.log) as devices:
        run_ranks(job, devices, node, runtime)


def main() -> None:
    log = Runtime().log
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app()
    except (PipelineError, OSError) as error:
        sys.exit(f"Error: {error}")
