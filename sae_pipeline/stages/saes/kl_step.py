"""The finish on the model's KL, as a part of an SAE's step."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from sae_pipeline.engine.pipeline.stage import Build
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages.saes.asset import SaeAsset

if TYPE_CHECKING:
    from sae_pipeline.analysis.evaluation.tracing import TracedRows


def traced_for_kl(node: SaeAsset, build: Build) -> "TracedRows":
    """It is asked before the training too, so that none is wasted on a model that cannot be used."""
    from sae_pipeline.analysis.evaluation.tracing import trace_rows
    from sae_pipeline.models.loading import load_adapter

    (source,) = node.config.sources
    config = node.project.activations[source.partition("/")[0]]
    name = config.dataset_name()
    datasets = {name: (node.project.datasets[name], build.parent(f"datasets/{name}"))} if name else {}
    trace = trace_rows(build.parent(f"memmaps/{source}"), config, datasets, build.identities)
    spec = trace and trace.batcher.spec
    is_on_tokens = spec and spec.modality.has_tokens and spec.config.positions == "tokens"
    if not (trace and spec and is_on_tokens and load_adapter(replace(spec, weightless=True), "cpu").predicts_tokens):
        raise ConfigError(
            f"{node.where}.kl_tokens: {source} does not come from the tokens of a model that predicts the next one. "
            "Remove that key."
        )
    return trace


def finish_draft(node: SaeAsset, build: Build, draft: Draft, devices: list[str]) -> None:
    """Replaces the draft's weights."""
    from sae_pipeline.activations.storage.reader import open_activations
    from sae_pipeline.analysis.evaluation.kl_finish import finish_on_kl
    from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS, read_sae, save_sae
    from sae_pipeline.models.loading import load_to_measure

    assert node.config.kl_tokens
    trace = traced_for_kl(node, build)
    spec = replace(trace.batcher.spec, leased=tuple(devices))
    adapter = load_to_measure(spec, devices[0], trace.provenance.precision)
    sae = read_sae(draft.folder, node.project.root, named_code=node.project.named_code())
    sae.requires_grad_(False).to(devices[0])
    rows = open_activations(build.parent(f"memmaps/{node.config.sources[0]}").folder)
    deviation = float(rows.stats.variance.mean().sqrt())
    finish = finish_on_kl(sae, adapter, trace, deviation, node.config.kl_tokens, build.runtime)
    said = f"the held-out KL went from {finish.kl_before:.4f} to {finish.kl_after:.4f}"
    if not finish.has_helped:
        draft.manifest.warnings.append(f"In the finish {said}, so it was not used. Raise `kl_tokens`, or remove it.")
        return
    build.runtime.log.info(f"{node.key}: In the finish {said}")
    sae.metadata["kl_finish"] = asdict(finish)
    for name in (CONFIG, WEIGHTS):  # they are links to the training's own files, which a later run may need again
        (draft.folder / name).unlink()
    save_sae(sae.cpu(), draft.folder)
