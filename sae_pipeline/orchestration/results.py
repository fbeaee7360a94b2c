"""Building `saes/`, `evals/` and `reports/`, which each draw on training, evaluation and reports together."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cache

from sae_pipeline.config.project import Project
from sae_pipeline.errors import StoreError
from sae_pipeline.evaluation.reconstruction import measure, open_sources
from sae_pipeline.planning.freshness import parent_input
from sae_pipeline.planning.graph import Node
from sae_pipeline.planning.identities import Identities
from sae_pipeline.runtime import Runtime
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.checkpoint import CONFIG, WEIGHTS, read_sae
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.draft import Draft
from sae_pipeline.training.history import METRICS, read_history

_QUICK_ROWS = 16384


def build_result(
    draft: Draft, project: Project, node: Node, parents: dict[str, Artifact], identities: Identities, runtime: Runtime
) -> None:
    if node.name in project.sweeps:
        return _compare(draft, project, node, parents, identities)
    config = project.saes[node.name]
    memmaps = {source: parents[f"memmaps/{source}"] for source in config.sources}
    if node.stage == "saes":
        return _train(draft, project, node, memmaps, runtime)

    from sae_pipeline.evaluation.build import METRICS as EVALUATION
    from sae_pipeline.evaluation.build import evaluate
    from sae_pipeline.evaluation.subjects import provenance

    checkpoint = parents[f"saes/{node.name}"]
    _check_consistent(node, parents, identities)
    sources = open_sources(memmaps, config.data)
    origins = {source: provenance(project, identities, memmap) for source, memmap in memmaps.items()}
    spread_out = any(origin and origin.feed.spec.config.device_map for origin in origins.values())
    with runtime.lease(0 if spread_out else 1) as (device, *_):
        sae = _load(checkpoint, project).to(device)
        if node.stage == "evals":
            return evaluate(draft, sae, config, sources, origins, runtime)

        from sae_pipeline.reports.build import build_report
        from sae_pipeline.reports.corpus import Corpus

        evaluation = parents[f"evals/{node.name}"]
        metrics, history = (
            durable.read_json(evaluation.checked(EVALUATION)),
            read_history(checkpoint.checked(METRICS).parent),
        )
        build_report(draft, sae, Corpus(sources, origins, config.report_rows), metrics, history, runtime)
        draft.manifest.details["metrics"] = evaluation.details["metrics"]


def _check_consistent(node: Node, parents: dict[str, Artifact], identities: Identities) -> None:
    """An old checkpoint must not be paired with new rows or new code, nor old metrics with a new checkpoint."""
    code_now = cache(identities.code)  # a sweep's variants share their class
    for key, parent in parents.items():
        code, reference = parent.manifest.inputs.get("architecture"), parent.manifest.config.get("architecture", "")
        if code and code_now(reference) != code:
            raise StoreError(f"{node.key}: {key} is out of date, since {reference} has changed. Materialize '*'.")
        for source in parents.keys() & parent.manifest.inputs.keys():
            if parent.manifest.inputs[source] != parent_input(Node(key, (), {}), parents[source].manifest):
                raise StoreError(f"{node.key}: {key} is out of date, since {source} has changed. Materialize '*'.")


def _load(checkpoint: Artifact, project: Project) -> Sae:
    checkpoint.checked(CONFIG)
    return read_sae(checkpoint.checked(WEIGHTS).parent, project.root).requires_grad_(False).eval()


def _train(draft: Draft, project: Project, node: Node, memmaps: dict[str, Artifact], runtime: Runtime) -> None:
    from sae_pipeline.reports.pictures import draw_curves
    from sae_pipeline.training.build import train_into

    with ExitStack() as stack:
        held: list[str] = []

        def lease(count: int) -> AbstractContextManager[list[str]]:
            """One lease for both parts, or a finished training would wait behind the next to be published."""
            if not held:
                held.extend(stack.enter_context(runtime.lease(count)))
            return nullcontext(held)

        train_into(draft, project, memmaps, replace(runtime, lease=lease))
        sources = open_sources(memmaps, project.saes[node.name].data)
        with lease(1) as (device, *_):
            metrics = measure(read_sae(draft.folder, project.root).to(device), sources, _QUICK_ROWS)
    draft.manifest.details["metrics"] = {key: metrics[key] for key in ("fvu", "pca_fvu", "l0", "dead_fraction", "rows")}
    draft.manifest.counts = {
        split: sum(each.manifest.counts[split] for each in memmaps.values()) for split in ("train", "val")
    }
    if metrics["split"] == "train":
        draft.manifest.warnings.append("There is no holdout, so the FVU is that of training rows.")
    draw_curves(read_history(draft.folder), draft.folder / "curves.png")


def _compare(draft: Draft, project: Project, node: Node, parents: dict[str, Artifact], identities: Identities) -> None:
    from sae_pipeline.reports.sweep import build_comparison

    _check_consistent(node, parents, identities)
    variants = project.sweeps[node.name]
    metrics = {name: parents[f"evals/{name}"].details["metrics"] for name in variants}
    build_comparison(draft, variants, metrics, lambda name: _load(parents[f"saes/{name}"], project).W_dec.data)
