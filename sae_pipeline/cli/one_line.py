"""The commands that write a project from their arguments, and build it."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sae_pipeline.cli.building import build_and_print, print_plan
from sae_pipeline.cli.options import Data, Device, TextColumn
from sae_pipeline.cli.results import print_results
from sae_pipeline.config.finding import current_project
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages import pipeline_of

if TYPE_CHECKING:
    from sae_pipeline.cli.quickstart.request import Request

Model = Annotated[str, typer.Argument(help="A hub name or a folder.")]
Layers = Annotated[str | None, typer.Option(help="Such as 6,12 or 0-25 or all. Default: the middle one.")]
Out = Annotated[Path | None, typer.Option(help="The project's folder. Default: one that is named after the model.")]
MaxTokens = Annotated[float | None, typer.Option(min=1, help="Read only this many, such as 5e8.")]
MaxItems = Annotated[float | None, typer.Option(min=2, help="Read only this many images or prompts.")]
Context = Annotated[int | None, typer.Option(min=2, help="Tokens per window.")]
Latents = Annotated[int | None, typer.Option(min=1, help="Default: 8 times the model's width.")]
K = Annotated[int | None, typer.Option(min=1, help="Active latents per row. Default: 32.")]
PrecisionName = StrEnum("PrecisionName", ["auto", "float32", "bfloat16"])
TypeName = StrEnum("TypeName", ["auto", "float16", "bfloat16", "float32"])
ModelPrecision = Annotated[PrecisionName | None, typer.Option(help="What the model computes in. Default: auto.")]
Dtype = Annotated[TypeName | None, typer.Option(help="What its rows are kept in. Default: the smallest that fits.")]
Cache = Annotated[bool | None, typer.Option(help="Store the activations. Default: if they are small.")]


def train(
    model: Model,
    data: Data,
    layers: Layers = None,
    out: Out = None,
    max_tokens: MaxTokens = None,
    max_items: MaxItems = None,
    context: Context = None,
    latents: Latents = None,
    k: K = None,
    cache: Cache = None,
    architecture: Annotated[str | None, typer.Option(help="Default: topk, or batchtopk for transcoders.")] = None,
    device: Device = "auto",
    transcoders: Annotated[
        bool, typer.Option("--transcoders", help="Train skip transcoders on the MLPs, by default on all.")
    ] = False,
    precision: ModelPrecision = None,
    dtype: Dtype = None,
    llm_labels: Annotated[
        bool, typer.Option("--llm-labels", help="Have a local instruction model write the labels. It needs a GPU.")
    ] = False,
    text: TextColumn = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of classes, for a probe.")] = None,
    pooled: Annotated[
        bool, typer.Option("--pooled", help="Take one row for each document, as an embedding model does.")
    ] = False,
    cross_layer: Annotated[
        bool, typer.Option("--cross-layer", help="Train one cross-layer transcoder for all MLPs, for `trace`.")
    ] = False,
) -> None:
    """Train SAEs on a model's residual stream, or transcoders on its MLPs. Run it again to resume."""
    from sae_pipeline.cli.quickstart.request import Request

    options = (layers, max_tokens, max_items, context, latents, k, cache, architecture)
    request = Request(
        model,
        data,
        *options,
        transcoders=transcoders or cross_layer,
        precision=precision,
        dtype=dtype,
        llm_labels=llm_labels,
    )
    _write_and_build(replace(request, text=text, label=label, pooled=pooled, cross_layer=cross_layer), out, device)


def diff(
    base: Model,
    tuned: Annotated[str, typer.Argument(help="Another with the same vocabulary and width.")],
    data: Data,
    layers: Layers = None,
    out: Out = None,
    max_tokens: MaxTokens = None,
    max_items: MaxItems = None,
    context: Context = None,
    latents: Latents = None,
    k: K = None,
    cache: Cache = None,
    device: Device = "auto",
    precision: ModelPrecision = None,
    dtype: Dtype = None,
) -> None:
    """Find the features that only one of two models has, with a crosscoder. Run it again to resume."""
    from sae_pipeline.cli.quickstart.request import Request

    options = (layers, max_tokens, max_items, context, latents, k, cache)
    _write_and_build(Request(base, data, *options, tuned=tuned, precision=precision, dtype=dtype), out, device)


def explain(
    data: Data,
    by: Annotated[str, typer.Option(metavar="COLUMN", help="A column of classes, numbers or dates, or `folder`.")],
    text: TextColumn = None,
    model: Annotated[str | None, typer.Option(help="An embedding model. Default: a small one for the data.")] = None,
    out: Annotated[Path | None, typer.Option(help="The project's folder. Default: one named after the data.")] = None,
    device: Device = "auto",
) -> None:
    """Find what sets documents apart by one column, and test each finding. Run it again for new data or columns."""
    from sae_pipeline.cli.quickstart.request import Request
    from sae_pipeline.cli.quickstart.study import add_study
    from sae_pipeline.cli.quickstart.writing import write_project

    if not by:
        raise ConfigError("--by: name a column, or `folder`.")
    request = Request(model or "", data, text=text, pooled=True, by=by)
    file = write_project(request, out or request.default_folder(), device, print)
    name = add_study(file, request)
    build_and_print(current_project(file), f"*studies/{name}", device, 0, False)


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A folder, an hf:// URL, or saelens:RELEASE/SAE_ID.")],
    data: Data,
    out: Annotated[Path | None, typer.Option(help="The project's folder. Default: named after the checkpoint.")] = None,
    model: Annotated[str | None, typer.Option(help="Default: the one that the checkpoint names.")] = None,
    layers: Annotated[
        str | None, typer.Option(help="For a set of transcoders, or a `*` in CHECKPOINT. Such as 6,12 or all.")
    ] = None,
    max_tokens: Annotated[float | None, typer.Option(min=1, help="Default: as many as the report needs.")] = None,
    text: TextColumn = None,
    norm_scaling_factor: Annotated[
        float | None, typer.Option(help="For a checkpoint whose files lack the scale of its rows.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Evaluate a published SAE or transcoder on your data, label its features, and write the report."""
    from sae_pipeline.cli.quickstart.request import Request

    request = Request(model or "", data, layers, max_tokens, text=text)
    _write_and_build(replace(request, checkpoint=checkpoint, norm_scaling_factor=norm_scaling_factor), out, device)


def _write_and_build(request: "Request", out: Path | None, device: str) -> None:
    from sae_pipeline.cli.quickstart.writing import write_project

    project = current_project(write_project(request, out or request.default_folder(), device, print))
    if print_plan(project, device, shorten=True):
        build_and_print(project, "*", device, 0, False, is_planned=True)
    else:
        print_results(project, {key: project.store_path / key for key in pipeline_of(project).graph})
