"""What happens to the model's output when a site's rows are replaced."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.analysis.evaluation.uncertainty import Groups, ratio_error
from sae_pipeline.config.activations import Site
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import Edit, edit_signal, intercept, run_checked
from sae_pipeline.models.positions import Layout, eligible
from sae_pipeline.models.provenance import Provenance

_LOGITS_PER_BATCH = 1 << 25
_LOGITS_AT_ONCE = 1 << 21
Editor = Callable[[Items], AbstractContextManager[object]]
"""Changes the model for a pass on those items."""
Effects = tuple[dict[str, float | None], Groups | None]
"""Metrics, and for a language model the two gaps in cross-entropy of each item, whose ratio is `ce_recovered`."""


@contextmanager
def spliced(adapter: ModelAdapter, site: Site, layout: Layout, items: Items, edit: Edit) -> Iterator[None]:
    """Edits just the positions, and for a pipeline the steps and prompts, that the token policy makes rows of."""
    spec = adapter.spec
    calls = count()
    allowed = eligible(spec, layout, items)

    def handler(signal: Tensor) -> Tensor | None:
        if next(calls) not in adapter.calls:
            return None
        mask = adapter.signal_mask(allowed, len(signal))
        return edit_signal(signal, site, mask, spec, edit)

    with intercept(adapter.find(site.module), site, handler):
        yield


def replacing(adapter: ModelAdapter, provenance: Provenance, edit: Edit) -> Editor:
    return lambda items: spliced(adapter, provenance.site, provenance.layout, items, edit)


def constant(mean: Tensor) -> Edit:
    return lambda x: mean.to(x.device).expand_as(x)


def splice_metrics(
    adapter: ModelAdapter, trace: TracedRows, reconstruct: Edit, mean: Tensor, most_items: int, runtime: Runtime
) -> Effects:
    """Beside the reconstruction, the site is ablated to the training mean."""
    splice, ablate = (replacing(adapter, trace.provenance, edit) for edit in (reconstruct, constant(mean)))
    return effects(adapter, trace, splice, ablate, most_items, runtime)


@torch.no_grad()
def effects(
    adapter: ModelAdapter, trace: TracedRows, splice: Editor, ablate: Editor, most_items: int, runtime: Runtime
) -> Effects:
    """On the held-out items of `trace`."""
    batcher = trace.batcher
    parts = defaultdict[str, list[Tensor]](list)
    if len(trace.numbers["val"]):
        numbers = trace.numbers["val"]
    else:
        numbers = trace.numbers["train"]
    items, seeds = batcher.load(numbers[spread(len(numbers), most_items)].tolist())
    picks = spread(len(items), most_items)
    logits = batcher.spec.text.get("vocabulary_size", 1) * batcher.spec.text.get("context", 1)
    size = int(np.clip(_LOGITS_PER_BATCH // logits, 1, batcher.batch_size(adapter.device)))
    progress = Progress(runtime.log, "Splicing into the model", len(picks), "items")
    for _, batch in batcher.batches(adapter, [items[at] for at in picks], [seeds[at] for at in picks], size):
        compare = _token_sums if adapter.predicts_tokens else _output_sums
        clean = run_checked(adapter, batch)
        for name, editor in (("spliced", splice), ("ablated", ablate)):
            with editor(batch):
                for key, value in compare(clean, name, run_checked(adapter, batch), batch).items():
                    parts[key].append(value.cpu().double())
        del clean
        progress.advance(len(batch))
    by_item = {key: torch.cat(values).numpy() for key, values in parts.items()}
    sums = {key: float(values.sum()) for key, values in by_item.items()}
    if not adapter.predicts_tokens:
        change = {name: (sums[name] / max(sums["clean"], 1e-300)) ** 0.5 for name in ("spliced", "ablated")}
        found = {"output_change": change["spliced"], "output_change_ablated": change["ablated"], "items": len(picks)}
        return {**found}, None
    means = {key: value / max(sums["tokens"], 1) for key, value in sums.items() if key != "tokens"}
    ablated = by_item["ce_ablated"]
    gaps = Groups(ablated - by_item["ce_spliced"], ablated - by_item["ce_clean"], by_item["tokens"])
    return means | ce_recovered(means, [gaps]) | {"items": len(picks)}, gaps


def ce_recovered(means: dict[str, float], gaps: list[Groups]) -> dict[str, float | None]:
    """With its error. Where ablation lowers the cross-entropy, a worse splice would seem to recover more."""
    gap = means["ce_ablated"] - means["ce_clean"]
    if gap <= 0:
        return {"ce_recovered": None, "ce_recovered_se": None}
    return {"ce_recovered": (means["ce_ablated"] - means["ce_spliced"]) / gap, "ce_recovered_se": ratio_error(gaps)}


def _token_sums(clean: Tensor, name: str, edited: Tensor, batch: Items) -> dict[str, Tensor]:
    """Per item. A few positions at a time, so that the two tensors of logits are all that is large."""
    keys = [f"ce_{name}", *(("ce_clean", "kl", "tokens") if name == "spliced" else ())]
    sums = torch.zeros((len(keys), len(clean)), dtype=torch.float64)
    places = batch.attention_mask[:, 1:].nonzero().to(clean.device)
    for part in places.split(max(_LOGITS_AT_ONCE // clean.shape[-1], 1)):
        item, position = part.T
        following = batch.inputs.to(clean.device)[item, position + 1, None]
        log_probs = edited[item, position].float().log_softmax(-1)
        found = [-log_probs.gather(1, following)[:, 0]]
        if name == "spliced":
            truth = clean[item, position].float().log_softmax(-1)
            kl = (truth.exp() * (truth - log_probs)).sum(1)
            found += [-truth.gather(1, following)[:, 0], kl, torch.ones_like(kl)]
        sums.index_add_(1, item.cpu(), torch.stack(found).cpu().double())
    return dict(zip(keys, sums, strict=True))


def _output_sums(clean: Tensor, name: str, edited: Tensor, batch: Items) -> dict[str, Tensor]:
    if batch.lengths is not None and clean.ndim == 3:
        clean, edited = (each[batch.attention_mask.to(each.device)] for each in (clean, edited))
    size = {"clean": clean.float().square().sum()[None]} if name == "spliced" else {}
    return size | {name: (edited.float() - clean.float()).square().sum()[None]}
