"""The `sae-pipeline` command. Each subcommand imports what it needs, so that `--help` is quick."""

import logging
import shutil
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sae_pipeline import api
from sae_pipeline.config.finding import current_project, demo_project
from sae_pipeline.config.project import Project
from sae_pipeline.demo import prepare
from sae_pipeline.errors import ConfigError, PipelineError, StoreError, suggest
from sae_pipeline.runtime import Runtime, format_bytes
from sae_pipeline.stages import pipeline_of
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
    built, store = (
        run_in_process(pipeline_of(project), select, device, workers, force, instance),
        Store(project.store_path),
    )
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
    from sae_pipeline.pipeline.plan import make_plan

    loaded = current_project(project)
    prepare(loaded)
    found = make_plan(pipeline_of(loaded))
    estimates = found.estimates()
    for key, reason in found.reasons.items():
        rows, size, _ = estimates[key]
        amounts = ", ".join(filter(None, [f"{rows:,} rows" if rows else "", format_bytes(size) if size else ""]))
        print(f"{key:<{max(map(len, found.reasons))}}  {reason}{amounts and f' (about {amounts})'}")
    for notice in found.notices:
        print(notice)
    for key, failure in found.failing.items():
        print(f"{key} fails a check, so nothing after it is built: {failure}")
    if found.errors:
        raise PipelineError("\n".join(found.errors.values()))
    if not found.reasons:
        return print("Nothing needs building." if found.failing else "Everything is up to date.")
    disk = next(folder for folder in (loaded.store_path, *loaded.store_path.parents) if folder.exists())
    total, free = sum(estimates[key].size or 0 for key in found.reasons), shutil.disk_usage(disk).free
    print(f"\n{len(found.reasons)} to build: about {format_bytes(total)} before reuse, with {format_bytes(free)} free.")


@app.command()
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
    column = max(len(site.module) for site in found)
    print(f"{'module':<{column}}  {'width':>6}  {'output':<16}  type")
    for module, width, shape, name, layers in found:
        is_range = layers and list(layers) == list(range(layers[0], layers[-1] + 1))
        numbers = f"{layers[0]}-{layers[-1]}" if is_range else ", ".join(map(str, layers))
        print(f"{module:<{column}}  {width:>6}  {shape!s:<16}  {name}{numbers and f'  (* = {numbers})'}")


@app.command()
def export(
    checkpoint: Checkpoint,
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    form: Annotated[ExportFormat, typer.Option("--format", help="The library that will load it.")],
) -> None:
    """Write a checkpoint for another library."""
    from sae_pipeline.exports.checkpoints import export_checkpoint

    export_checkpoint(api.load_sae(checkpoint), output, form)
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
    from sae_pipeline.activations.storage.reader import Activations
    from sae_pipeline.exports.codes import write_msae, write_sparse
    from sae_pipeline.pipeline.devices import candidates
    from sae_pipeline.store.artifact import Artifact

    rows = Activations(Artifact(memmaps), None if split == Split.all else split)
    sae = api.load_sae(checkpoint, next(iter(candidates(device))))
    print(*(write_sparse if form == CodeFormat.sparse else write_msae)(sae, rows, output, Runtime()), sep="\n")


@app.command()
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


@app.command()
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


@app.command()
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


@app.command()
def join(
    name: Annotated[str, typer.Argument(help="The SAE's name.")],
    node: Annotated[int, typer.Option(min=1, help="This machine's number. The one that runs the step is 0.")],
    project: ProjectFile = None,
    device: Device = "auto",
) -> None:
    """Add this machine's devices to an SAE that trains on several machines."""
    from sae_pipeline.pipeline.devices import lease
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
