"""The commands that take a trained SAE."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from sae_pipeline import api
from sae_pipeline.cli.names import is_checkpoint, memmap_of, named, own_data, report_of, several
from sae_pipeline.cli.options import Device, ProjectFile
from sae_pipeline.config.finding import existing_project
from sae_pipeline.config.layers import inputs_and_targets
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.details import Trained
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.durable import read_json
from sae_pipeline.engine.store.manifest import MANIFEST
from sae_pipeline.engine.store.store import store_of
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages.saes.as_parent import version_of

if TYPE_CHECKING:
    from sae_pipeline.analysis.exports.hub import Upload

Checkpoint = Annotated[str, typer.Argument(help="An SAE's name, a folder, an hf:// URL, or saelens:RELEASE/SAE_ID.")]
ExportFormat = StrEnum("ExportFormat", ["sparsify", "saelens", "site", "circuit-tracer"])
CodeFormat = StrEnum("CodeFormat", ["sparse", "msae"])
Split = StrEnum("Split", ["all", "train", "val"])


def export(
    checkpoint: Annotated[str, typer.Argument(help="An SAE's or a sweep's name, a folder, or an hf:// URL.")],
    output: Annotated[Path, typer.Argument(help="The folder to write.")],
    form: Annotated[ExportFormat, typer.Option("--format", help="The library that will load it, or site.")],
    project: ProjectFile = None,
) -> None:
    """Write a checkpoint for another library, or a report as one folder that works anywhere."""
    if form == ExportFormat.site:
        from sae_pipeline.analysis.exports.sites import export_site

        export_site(Path(named(checkpoint, "reports", project)), output)
        print(output / "index.html")
    elif form == "circuit-tracer":
        from sae_pipeline.analysis.exports.circuit_tracer import export_set

        locations = several(checkpoint, project)
        model = export_set(list(locations), lambda name: api.load_sae(locations[name]), output)
        print(f"{output}\nIn circuit-tracer: ReplacementModel.from_pretrained({model!r}, {str(output.absolute())!r})")
    else:
        from sae_pipeline.analysis.exports.checkpoints import export_checkpoint

        limit = export_checkpoint(api.load_sae(named(checkpoint, "saes", project)), output, form)
        if limit:
            Runtime().log.warning(limit)
        print(output)


def encode(
    checkpoint: Checkpoint,
    memmaps: Annotated[Path, typer.Argument(help="The rows, such as artifacts/memmaps/SET/SITE.")],
    output: Annotated[Path, typer.Argument(help="The file to write, or for msae the start of both files' names.")],
    form: Annotated[CodeFormat, typer.Option("--format", help="A SciPy matrix, or dense arrays.")] = CodeFormat.sparse,
    split: Annotated[Split, typer.Option(help="`all` keeps an imported array in its own order.")] = Split.all,
    device: Device = "auto",
    beside: Annotated[
        list[Path] | None, typer.Option(help="The rows of a crosscoder's next source. Repeat it.")
    ] = None,
) -> None:
    """Write the codes of every row of a data set."""
    from sae_pipeline.activations.storage.paired import open_rows, widths_of
    from sae_pipeline.analysis.exports.codes import write_msae, write_sparse
    from sae_pipeline.engine.pipeline.devices import candidates

    rows = open_rows([Artifact(each) for each in (memmaps, *(beside or ()))], None if split == Split.all else split)
    if rows.stream and split != Split.val:
        Runtime().log.warning(f"{memmaps} has `cache: false`, so only a sample of its training rows is encoded.")
    sae = api.load_sae(named(checkpoint, "saes", None), next(iter(candidates(device))))
    if (beside or len(sae.wiring.read_sites) > 1) and widths_of(rows) != sae.wiring.widths:
        further = "the other inputs and then the targets" if sae.wiring.is_cross_layer else "each further one's"
        raise ConfigError(f"{checkpoint} is {sae.wiring}. Give the first source's rows, and {further} with --beside.")
    print(*(write_sparse if form == CodeFormat.sparse else write_msae)(sae, rows, output, Runtime()), sep="\n")


def compare(
    a: Checkpoint,
    b: Checkpoint,
    data: Annotated[
        str | None, typer.Option(help="SET/SITE or a folder of memmaps; paired ones with commas. Default: their own.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The page's folder. Default: ./compare-A-B.")] = None,
    project: ProjectFile = None,
    device: Device = "auto",
) -> None:
    """Write one page for two SAEs of one site: their metrics on the same rows, and their matched features."""
    from sae_pipeline.analysis.evaluation.sources import Source
    from sae_pipeline.config.loading import parse_section
    from sae_pipeline.config.saes import SaeConfig
    from sae_pipeline.engine.pipeline.devices import candidates
    from sae_pipeline.web.pair import RECORD, Side, build_pair_page

    out = out or Path(f"compare-{Path(a).name}-{Path(b).name}")
    if out.exists() and not (out / RECORD).exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} exists, and is no comparison. Choose another folder with --out.")
    locations = [named(each, "saes", project) for each in (a, b)]
    sides = []
    for name, location in zip((a, b), locations, strict=True):
        sae = api.load_sae(location, next(iter(candidates(device))))
        features = sae.home.features()
        labels = features.table["label"].to_pylist() if features else None
        report = report_of(location)
        address = quote(os.path.relpath(report / "index.html", out.resolve())) if report else None
        sides.append(Side(name, sae, labels, address))
    wiring = sides[0].sae.wiring
    given = data and (data.split(",") if wiring.is_paired else [data])
    memmaps, traces = zip(
        *(memmap_of(each, project) for each in given or own_data(locations, [side.sae for side in sides])), strict=True
    )
    first, *partners = sites = [memmap.manifest.key.removeprefix("memmaps/") for memmap in memmaps]
    pairing: dict[str, object] = {}
    if partners:
        if wiring.reconstructs:
            pairing = {"crosscode": sites}
        elif wiring.is_cross_layer:
            pairs = list(zip(*inputs_and_targets(sites), strict=False))
            pairing = {"target": pairs[0][1], "cross_layer": pairs}
        else:
            pairing = {"target": partners[0]}
    config = parse_section(SaeConfig, {"data": first, **pairing}, "--data")
    source = Source.of(memmaps, config)
    if all(traces):
        traced = [each and each.of_pairs(source.train, source.held_out) for each in traces]
    else:
        traced = [None] * len(sites)
    record = build_pair_page(sides, config, source, dict(zip(sites, traced, strict=True)), out, Runtime())
    for name, metrics in ((record[key]["name"], record[key]["metrics"]) for key in "ab"):
        print(f"{name}: FVU {metrics['fvu']:.3f} at L0 {metrics['l0']:.0f}, with {metrics['latents']:,} latents")
    print(f"{record['matched']:,} features match: {out / 'index.html'}")


def publish(
    name: Annotated[str, typer.Argument(help="An SAE's or a sweep's name, or a checkpoint's folder.")],
    repo: Annotated[str, typer.Argument(help="OWNER/NAME on the Hugging Face hub. It is created if need be.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone see it.")] = False,
    examples: Annotated[
        bool, typer.Option("--examples", help="Add labels and examples, which quote your text.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="The hub's name for a model that you have in a folder.")] = None,
    project: ProjectFile = None,
) -> None:
    """Upload an SAE to the hub with a card, for `load_sae` and SAELens. It is private unless you say otherwise."""
    from sae_pipeline.analysis.exports import hub

    if Path(name).name == name and not is_checkpoint(name):
        loaded = existing_project(project)
        uploads = [_upload(named(each, "saes", project), loaded, examples) for each in loaded.sweeps.get(name, [name])]
    else:
        uploads = [_upload(name, None, examples)]
    print(*hub.publish(uploads, repo.removeprefix("hf://"), model, public=public), sep="\n")


def _upload(location: str, project: Project | None, examples: bool) -> "Upload":
    from sae_pipeline.analysis.evaluation.build import METRICS
    from sae_pipeline.analysis.exports.hub import Upload
    from sae_pipeline.models.provenance import provenances

    sae = api.load_sae(location)
    folder = Path(location).expanduser()
    features = sae.home.features() if examples else None
    if examples and not features:
        raise ConfigError(f"The features of {location} are not built. Build the project, or leave out --examples.")
    if not (folder / MANIFEST).exists():
        return Upload(folder.resolve().name, sae, {}, 0, {}, None)
    manifest = Artifact(folder).manifest
    store = store_of(folder)
    name = manifest.key.removeprefix("saes/")
    metrics = Measured.of(manifest).metrics | {"split": "val" if manifest.counts["val"] else "train"}
    data = {}
    for each in store.readable_versions(f"evals/{name}") if store else ():
        if each.manifest.inputs[manifest.key] == version_of(manifest):
            metrics = read_json(each.checked(METRICS))
            break
    for source, provenance in provenances(sae.metadata).items():
        dataset = project and project.datasets.get(provenance.dataset)
        if dataset and isinstance(dataset.path, str) and dataset.path.startswith("hf://"):
            data[source] = dataset.path
    return Upload(name, sae, metrics, Trained.of(manifest).training.rows, data, features)
