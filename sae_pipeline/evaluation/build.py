"""Building `evals/<name>`."""

from typing import Any

import numpy as np

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.evaluation.probe import probe_metrics
from sae_pipeline.evaluation.reconstruction import Source, measure
from sae_pipeline.evaluation.splice import ce_recovered, splice_metrics
from sae_pipeline.evaluation.tracing import TracedRows
from sae_pipeline.models.loading import load_adapter
from sae_pipeline.runtime import Runtime
from sae_pipeline.sae.base import Sae
from sae_pipeline.store import durable
from sae_pipeline.store.draft import Draft

FORMAT = 1
METRICS = "metrics.json"
_TOKEN_METRICS = ("ce_clean", "ce_spliced", "ce_ablated", "ce_recovered", "kl")
_OUTPUT_METRICS = ("output_change", "output_change_ablated")


def evaluate(
    draft: Draft,
    sae: Sae,
    config: SaeConfig,
    sources: dict[str, Source],
    traces: dict[str, TracedRows | None],
    runtime: Runtime,
) -> None:
    metrics = measure(sae, sources, config.eval_rows)
    per_source, device = metrics["sources"], str(sae.b_dec.device)
    for name, source in sources.items():
        if (trace := traces[name]) is None:
            continue
        if config.eval_items:
            adapter = load_adapter(trace.batcher.spec, device, trace.provenance.precision)
            mean = source.train.stats.mean
            per_source[name] |= splice_metrics(
                adapter, trace, lambda x: sae(x.to(device)).to(x.device), mean, config.eval_items, runtime
            )
            del adapter
        if trace.batcher.spec.modality.has_pictures and (probe := probe_metrics(sae, source, config.eval_rows)):
            per_source[name]["probe"] = metrics["probe"] = probe
    for key in (*_TOKEN_METRICS, *_OUTPUT_METRICS):
        own = [name for name in sources if per_source[name].get(key) is not None]
        values, shares = [per_source[name][key] for name in own], [sources[name].share for name in own]
        metrics[key] = float(np.average(values, weights=shares)) if own else None
    if metrics["ce_clean"] is not None:
        metrics["ce_recovered"] = ce_recovered(metrics)
    metrics.setdefault("probe", None)
    metrics["absent"] = _absent(metrics, config, any(traces.values()))
    metrics |= {"format": FORMAT, "ablation": "mean", "latents": sae.latents}
    if metrics["split"] == "train":
        draft.manifest.warnings.append("There is no holdout, so these are metrics of training rows.")
    durable.write_json(draft.folder / METRICS, metrics)
    draft.manifest.details["metrics"] = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    draft.manifest.work = {"computed": metrics["rows"], "reused": 0}


def _absent(metrics: dict[str, Any], config: SaeConfig, has_model: bool) -> dict[str, str]:
    """Why each metric that is null is."""
    reasons = dict.fromkeys(_TOKEN_METRICS, "the model does not predict tokens")
    reasons |= dict.fromkeys(_OUTPUT_METRICS, "a language model is judged by its cross-entropy")
    if metrics["ce_clean"] is not None:
        reasons["ce_recovered"] = "ablating the site does not change the cross-entropy"
    if not has_model or not config.eval_items:
        reasons = dict.fromkeys(reasons, "eval_items is 0" if has_model else "imported activations have no model")
    reasons["probe"] = "it needs images in two or more subfolders, and a holdout with those labels"
    return {key: reason for key, reason in reasons.items() if metrics[key] is None}
