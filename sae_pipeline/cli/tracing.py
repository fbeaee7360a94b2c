"""The command that explains a model's next token."""

import re
from pathlib import Path
from typing import Annotated

import typer

from sae_pipeline import api
from sae_pipeline.cli.names import is_checkpoint
from sae_pipeline.cli.options import Device, ProjectFile
from sae_pipeline.cli.results import circuit_scores
from sae_pipeline.config.finding import existing_project
from sae_pipeline.engine.hub.layouts import is_cross_layer, is_transcoder_set
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError, suggest

_WORDS_IN_NAME = 6


def trace(
    name: Annotated[str, typer.Argument(help="The transcoders' name in the project, their folder or an hf:// URL.")],
    prompt: Annotated[list[str], typer.Argument(help="A text. With several, it shows the circuit that they share.")],
    target: Annotated[
        list[str] | None, typer.Option(metavar="TOKEN", help="Default: the likeliest. Repeat it for each prompt.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The page's folder. Default: named after the prompt.")] = None,
    project: ProjectFile = None,
    device: Device = "auto",
) -> None:
    """Show which features lead the model to its next token, and check that in the real model."""
    from sae_pipeline.analysis.circuits.supernodes import supernodes
    from sae_pipeline.engine.pipeline.devices import candidates
    from sae_pipeline.models.tokens import printable
    from sae_pipeline.web.circuit import check_free, metrics_of

    for text in (text for text in (*prompt, *(target or ())) if text != text.encode(errors="replace").decode()):
        raise ConfigError(f"{text!a} is not UTF-8. Convert it, or set your terminal to UTF-8.")
    words = re.findall(r"\w+", prompt[0].lower())[:_WORDS_IN_NAME]
    out = out or Path("-".join(["circuit", *words])[:80])
    check_free(out)
    graph = api.trace(_locations(name, project), prompt, target, device=next(iter(candidates(device)))).prune()
    page = graph.save(out)
    logit = graph.logits[0]
    print(f"{logit.label!r} has a probability of {logit.activation:.1%}: {circuit_scores(metrics_of(graph))}")
    if not graph.are("feature").any():
        print("  No feature is shared by most of the prompts." if graph.by_prompt else "  No feature bears on it.")
    for group in supernodes(graph):
        print(printable(f"  at {graph.tokens[graph.nodes[group.members[0]].position]!r}: {group.name}"))
    print(page)


def _locations(name: str, project: Path | None) -> list[str]:
    path = Path(name)
    if len(path.parts) != 1 or is_checkpoint(name) or is_transcoder_set(path) or is_cross_layer(path):
        return [name]
    loaded = existing_project(project)
    names = loaded.transcoders_of(name)
    if not names and name in loaded.sweeps:
        raise ConfigError(
            f"{name!r} is not one transcoder for each layer. If it also sweeps other keys, choose one value of each "
            f"with a pattern, which has a * for the layer in a name such as {next(iter(loaded.sweeps[name]))}."
        )
    if not names:
        raise ConfigError(
            f"{name!r} is no cross-layer transcoder of {loaded.file}, and no set with a transcoder for each layer. "
            f"{suggest(name, loaded.transcoder_sets()) if loaded.transcoder_sets() else 'Run `train --cross-layer`.'}"
        )
    return [str(Store(loaded.store_path).require(f"saes/{each}").folder) for each in names]
