"""Building `evals/<name>`."""

from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from sae_pipeline.analysis.details import FvuDiagnostics
from sae_pipeline.analysis.evaluation import alignment
from sae_pipeline.analysis.evaluation.coding import predict, spread
from sae_pipeline.analysis.evaluation.dictionary import decoder_overlap, duplicate_fraction
from sae_pipeline.analysis.evaluation.fvu_diagnostics import describe_outliers, outlier_warning, source_warnings
from sae_pipeline.analysis.evaluation.paired_splice import paired_effects
from sae_pipeline.analysis.evaluation.probe import probe_metrics
from sae_pipeline.analysis.evaluation.reconstruction import densities, judge_together, summarize
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.analysis.evaluation.splice import Effects, ce_recovered, splice_metrics
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.analysis.evaluation.uncertainty import Groups, density_shifts
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.directions import Directions
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.loading import load_to_measure

FORMAT = 1
METRICS = "metrics.json"
_TOKEN_METRICS = ("ce_clean", "ce_spliced", "ce_ablated", "ce_recovered", "ce_recovered_se", "kl")
_OUTPUT_METRICS = ("output_change", "output_change_ablated")


def evaluate(
    draft: Draft,
    sae: Sae,
    config: SaeConfig,
    sources: dict[str, Source],
    further: dict[str, Source],
    traces: dict[str, TracedRows | None],
    runtime: Runtime,
) -> None:
    """`further` has the sites of `eval_data`."""
    for name, source in further.items():
        if source.wiring != sae.wiring:
            has, takes = (" → ".join(map(str, each.wiring.widths)) for each in (source, sae))
            raise ConfigError(
                f"saes.{draft.key.partition('/')[2]}.eval_data: {name} has width {has}, and the SAE "
                f"takes {takes}. Remove it."
            )
    metrics, flattery, usual = assess(sae, config, sources, traces, runtime)
    if metrics["split"] == "train" and not config.checkpoint:
        metrics["warnings"].append("There is no holdout, so these are metrics of training rows.")
    metrics["eval_data"] = {}
    for name, source in further.items():
        own, _, density = assess(sae, config, {name: source}, traces, runtime)
        shifts = density_shifts(usual, metrics["rows"], density, own["rows"])
        own["shifted"] = [{"feature": at, "usual": usual[at], "here": density[at]} for at in shifts]
        metrics["eval_data"][name] = own
        metrics["warnings"] += own["warnings"]
    draft.manifest.warnings += metrics["warnings"]
    durable.write_json(draft.folder / METRICS, metrics)
    numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
    numbers |= {f"fvu_on_{name}": own["fvu"] for name, own in metrics["eval_data"].items()}
    Measured(metrics=numbers).add_to(draft.manifest)
    FvuDiagnostics(flattery=flattery).add_to(draft.manifest)
    draft.manifest.work = {"computed": metrics["rows"], "reused": 0}


def assess(
    sae: Sae, config: SaeConfig, sources: dict[str, Source], traces: dict[str, TracedRows | None], runtime: Runtime
) -> tuple[dict[str, Any], dict[str, list[str]], np.ndarray]:
    """The metrics, their warnings by cause, and each latent's density."""
    views = next(iter(sources.values())).by_site() if config.crosscode else []
    judged = {}
    by_site = dict[str, dict[str, Any]]()
    for name, source in sources.items():
        judged[name], *each_alone = judge_together(sae, [source, *views], config.eval_rows)
        for site, own in zip(config.crosscode or (), each_alone, strict=True):
            by_site |= summarize(sae, {site: own.source}, {site: own})["sources"]
    metrics = summarize(sae, sources, judged)
    per_source = metrics["sources"]
    gaps = []
    outliers = list[str]()
    for name, source in sources.items():
        own = per_source[name]
        trace = traces[name]
        indexes = judged[name].indexes
        is_outlier = judged[name].is_outlier
        typical = indexes[~is_outlier]
        own["cknna"] = alignment.cknna_of_rows(sae, source.held_out, typical[spread(len(typical), alignment.MOST_ROWS)])
        if is_outlier.any():
            split = "train" if source.held_out is source.train else "val"
            own["outliers"] = describe_outliers(source.held_out, indexes[is_outlier], trace, split)
            outliers += filter(None, [outlier_warning(name, own)])
        if trace is None:
            continue
        if config.eval_items:
            paired = [traces[site] for site in config.paired(name)]
            found = _effects(sae, [each for each in paired if each], source, config.eval_items, runtime)
            for scores, (values, by_item) in zip(by_site.values() or [own], found, strict=True):
                scores |= values
                gaps += [by_item._replace(share=source.share)] if by_item else []
        probe = probe_metrics(sae, source, config.eval_rows)
        if probe:
            probe[trace.batcher.spec.modality.noun] = probe.pop("units")
            own["probe"] = metrics["probe"] = probe
    weighed = [(per_source[name], source.share) for name, source in sources.items()]
    for key in ("cknna", *_TOKEN_METRICS, *_OUTPUT_METRICS):
        known = [
            (own[key], share)
            for own, share in [*weighed, *zip(by_site.values(), repeat(1.0))]
            if own.get(key) is not None
        ]
        metrics[key] = (
            float(np.average([value for value, _ in known], weights=[w for _, w in known])) if known else None
        )
    if gaps:
        # A crosscoder's sources have the same items, so those are not drawn apart.
        errors = [Groups(*np.sum([each[:3] for each in gaps], 0))] if by_site else gaps
        metrics |= ce_recovered(metrics, errors)
    metrics.setdefault("probe", None)
    metrics["absent"] = _absent(metrics, config, any(map(traces.get, sources)))
    metrics["decoder_overlap"] = decoder_overlap(Directions.of(sae))
    metrics["duplicate_fraction"] = duplicate_fraction(Directions.of(sae))
    metrics |= {"format": FORMAT, "ablation": "mean", "latents": sae.latents}
    flattery = {"outliers": outliers, "sources": source_warnings(metrics)}
    metrics |= {"sources": by_site} if by_site else {}
    return metrics | {"warnings": [*outliers, *flattery["sources"]]}, flattery, densities(sources, judged)


def _effects(sae: Sae, traces: list[TracedRows], source: Source, most_items: int, runtime: Runtime) -> list[Effects]:
    """For each site that it predicts."""
    (trace, *partners) = traces
    device = str(sae.b_dec.device)
    mean = source.train.stats.mean
    if partners:
        return paired_effects(sae, traces, mean, most_items, runtime)
    adapter = load_to_measure(trace.batcher.spec, device, trace.provenance.precision)
    return [splice_metrics(adapter, trace, partial(predict, sae), mean, most_items, runtime)]


def _absent(metrics: dict[str, Any], config: SaeConfig, has_model: bool) -> dict[str, str]:
    """Why each metric that is null is."""
    reasons = dict.fromkeys(_TOKEN_METRICS, "the model does not predict tokens")
    reasons |= dict.fromkeys(_OUTPUT_METRICS, "a language model is judged by its cross-entropy")
    if metrics["ce_clean"] is not None:
        reasons["ce_recovered"] = "ablating the site does not raise the cross-entropy"
        reasons["ce_recovered_se"] = "it needs `ce_recovered`, and two or more items"
    if not has_model or not config.eval_items:
        reasons = dict.fromkeys(reasons, "eval_items is 0" if has_model else "imported activations have no model")
    reasons["probe"] = "it needs two or more labels, from subfolders or `label_field`, and a holdout with those labels"
    reasons |= {"fvu_se": "the rows are all of one passage, picture or block", "cknna": "too few rows have codes"}
    return {key: reason for key, reason in reasons.items() if metrics[key] is None}
