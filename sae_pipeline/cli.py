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
ExportFormat = StrEnum("ExportFormat", ["sparsify", "saelens", "site"])
CodeFormat = StrEnum("CodeFormat", ["sparse", "msae"])
Split = StrEnum("Split", ["all", "train", "val"])
Kind = StrEnum("Kind", ["text", "images"])


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sae-pipeline {version('sae-pipeline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    data: Annotated[str, typer.Argument(help="Text, chat or images: a folder, a file, a glob or a URL.")],
    layers: Annotated[str | None, typer.Option(help="Such as 6,12 or 0-25 or all. Default: the middle one.")] = None,
    out: Annotated[Path | None, typer.Option(help="The project's folder. Default: ./sae-MODEL.")] = None,
    max_tokens: Annotated[float | None, typer.Option(min=1, help="Read only this many, such as 5e8.")] = None,
    max_items: Annotated[float | None, typer.Option(min=2, help="Read only this many images or prompts.")] = None,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens per window.")] = None,
    latents: Annotated[int | None, typer.Option(min=1, help="Default: 8 times the model's width.")] = None,
    k: Annotated[int | None, typer.Option(min=1, help="Active latents per row. Default: 32.")] = None,
    cache: Annotated[bool | None, typer.Option(help="Store the activations. Default: if they are small.")] = None,
    architecture: Annotated[str | None, typer.Option(help="Such as topk. Default: matryoshka.")] = None,
    device: Device = "auto",
) -> None:
    """Train SAEs on a model's residual stream. Run it again to resume."""
    from sae_pipeline.quickstart import Request, write_project

    request = Request(model, data, layers, max_tokens, max_items, context, latents, k, cache, architecture)
    project = current_project(write_project(request, out or request.default_folder(), device, print))
    if _print_plan(project, device, shorten=True):
        _build(project, "*", device, 0, False)
    else:
        _print_results(project, {key: project.store_path / key for key in pipeline_of(project).graph})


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
    _print_results(project, run_in_process(pipeline_of(project), select, device, workers, force, instance))


def _print_results(project: Project, built: dict[str, Path]) -> None:
    store = Store(project.store_path)
    for name in (name for name in project.saes if f"saes/{name}" in built):
        judged = store.require(f"evals/{name}" if f"evals/{name}" in built else f"saes/{name}")
        fvu, pca, l0 = (judged.details["metrics"][key] for key in ("fvu", "pca_fvu", "l0"))
        split = "held-out" if store.require(f"saes/{name}").manifest.counts["val"] else "training"
        print(f"\n{name}: {split} FVU {fvu:.3f} (PCA {pca:.3f}) at L0 {l0:.0f}")
        if abs((typical := judged.details["metrics"].get("fvu_typical", fvu)) - fvu) > 0.1 * fvu:
            print(f"  without outlier rows, FVU is {typical:.3f}")
        if changes := store.require(f"saes/{name}").details.get("changes"):
            counts = (f"{count:,} {what}" for what, count in changes.items() if count and what != "shifted")
            print(f"  since the version before: {', '.join(counts)}")
        print(f"  checkpoint: {built[f'saes/{name}']}")
        if report := built.get(f"reports/{name}"):
            print(f"  report:     {report / 'index.html'}")
    for name in (name for name in project.sweeps if f"reports/{name}" in built):
        print(f"\n{name}: all are compared in {built[f'reports/{name}'] / 'index.html'}")


@app.command()
def plan(
    project: ProjectFile = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also run a few steps, to give the time.")] = False,
    device: Device = "auto",
) -> None:
    """Print what would be rebuilt and why, with estimates of tokens, disk and device memory."""
    loaded = current_project(project)
    prepare(loaded)
    _print_plan(loaded, device, measure)


def _print_plan(project: Project, device: str, measure: bool = False, shorten: bool = False) -> bool:
    """Returns whether there is anything to do."""
    from sae_pipeline.pipeline.plan import make_plan
    from sae_pipeline.pipeline.printout import plan_lines

    found = make_plan(pipeline_of(project))
    for line in plan_lines(found, found.estimates(device, measure=measure), shorten=shorten):
        print(line, flush=True)
    if found.errors:
        raise PipelineError("\n".join(list(dict.fromkeys(found.errors.values()))[:10]))
    return bool(found.reasons or found.failing)


@app.command()
def submit(
    project: ProjectFile = None,
    select: Annotated[str, typer.Option(help="Dagster's syntax, such as '*saes/NAME'.")] = "*",
    device: Device = "auto",
) -> None:
    """Run `build` as a Slurm job, which writes checkpoints and requeues when it is pre-empted or runs out of time."""
    from sae_pipeline import slurm

    job = slurm.submit(current_project(project), select, device)
    print(f"Submitted job {job.job_id}. Its log will be {job.paths.stdout}")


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
    checkpoint: Annotated[
        Path, typer.Argument(help="An SAE's or a sweep's name, or a folder such as artifacts/saes/NAME.")
    ],
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    form: Annotated[ExportFormat, typer.Option("--format", help="The library that will load it, or site.")],
    project: ProjectFile = None,
) -> None:
    """Write a checkpoint for another library, or a report as one folder that works anywhere."""
    if form == ExportFormat.site:
        from sae_pipeline.exports.sites import export_site

        export_site(_named(checkpoint, "reports", project), output)
        print(output / "index.html")
    else:
        from sae_pipeline.exports.checkpoints import export_checkpoint

        export_checkpoint(api.load_sae(_named(checkpoint, "saes", project)), output, form)
        print(output)


def _named(given: Path, stage: str, project: Path | None) -> Path:
    """The folder that is given, or else the asset of that name."""
    if len(given.parts) != 1 or any((given / name).exists() for name in ("manifest.json", "cfg.json")):
        return given
    loaded = current_project(project)
    if (name := given.name) not in (names := [*loaded.saes, *(loaded.sweeps if stage == "reports" else ())]):
        raise ConfigError(f"{name!r} is no checkpoint's folder, and no SAE of {loaded.file}. {suggest(name, names)}")
    return Store(loaded.store_path).require(f"{stage}/{name}").folder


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
    if rows.stream and split != Split.val:
        Runtime().log.warning(f"{memmaps} has `cache: false`, so only a sample of its training rows is encoded.")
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
    from sae_pipeline.training.job import Job
    from sae_pipeline.training.launch import JOB, run_ranks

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
