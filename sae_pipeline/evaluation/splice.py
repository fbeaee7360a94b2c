"""What happens to the model's output when a site's rows are replaced."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.config.activations import Site
from sae_pipeline.evaluation.coding import spread
from sae_pipeline.evaluation.subjects import Provenance
from sae_pipeline.models.hooks import from_rows, intercept, run_checked, to_rows
from sae_pipeline.models.positions import Layout, eligible, pool
from sae_pipeline.models.subject import Items, Subject
from sae_pipeline.runtime import Progress, Runtime

Edit = Callable[[Tensor], Tensor]
"""From float32 rows [n, d] to what replaces them."""
_LOGITS_PER_BATCH = 1 << 25


def edit_signal(signal: Tensor, site: Site, mask: Tensor, pooled: bool, edit: Edit) -> Tensor:
    """Edits the positions in `mask` [n, positions]. For a pooled vector, they all move by as much as it does."""
    rows, mask = to_rows(signal, site).float(), mask.to(signal.device)
    rows = rows.reshape(*mask.shape, -1)
    if pooled:
        mean = pool(rows, mask)[:, 0]
        edited = rows + (edit(mean) - mean)[:, None] * mask[..., None]
    else:
        edited = rows.index_put((mask,), edit(rows[mask]))
    return from_rows(edited, signal, site)


@contextmanager
def spliced(subject: Subject, site: Site, layout: Layout, items: Items, edit: Edit) -> Iterator[None]:
    """Edits just the positions, and for a pipeline the steps and prompts, that the token policy makes rows of."""
    spec, calls = subject.spec, count()
    allowed = eligible(spec, layout, items)

    def handler(signal: Tensor) -> Tensor | None:
        if next(calls) not in subject.calls:
            return None
        if spec.kind == "prompts":
            mask = torch.cat([torch.zeros_like(allowed)[: len(signal) - len(items)], allowed])
        else:
            mask = allowed.repeat_interleave(layout.timesteps, 0)
        return edit_signal(signal, site, mask, spec.config.positions == "pooled", edit)

    with intercept(subject.find(site.module), site, handler):
        yield


@torch.no_grad()
def splice_metrics(
    subject: Subject, origin: Provenance, reconstruct: Edit, mean: Tensor, most_items: int, runtime: Runtime
) -> dict[str, float | None]:
    """Beside the reconstruction, the site is ablated to the training mean."""
    feed, sums = origin.feed, defaultdict[str, float](float)
    numbers = origin.numbers["val"] if len(origin.numbers["val"]) else origin.numbers["train"]
    items, seeds = feed.load(numbers[spread(len(numbers), most_items)].tolist())
    picks = spread(len(items), most_items)
    logits = feed.spec.text.get("vocabulary_size", 1) * feed.spec.text.get("context", 1)
    size = int(np.clip(_LOGITS_PER_BATCH // logits, 1, feed.batch_size(subject.device)))
    progress = Progress(runtime.log, "Splicing into the model", len(picks), "items")
    for _, batch in feed.batches(subject, [items[at] for at in picks], [seeds[at] for at in picks], size):
        outputs = {"clean": run_checked(subject, batch).float()}
        for name, edit in (("spliced", reconstruct), ("ablated", lambda x: mean.to(x.device).expand_as(x))):
            with spliced(subject, origin.site, origin.layout, batch, edit):
                outputs[name] = run_checked(subject, batch).float()
        for key, value in (_token_sums if subject.predicts_tokens else _output_sums)(outputs, batch).items():
            sums[key] += float(value)
        progress.advance(len(batch))
    if not subject.predicts_tokens:
        change = {name: (sums[name] / max(sums["clean"], 1e-300)) ** 0.5 for name in ("spliced", "ablated")}
        return {"output_change": change["spliced"], "output_change_ablated": change["ablated"], "items": len(picks)}
    means = {key: value / max(sums["tokens"], 1) for key, value in sums.items() if key != "tokens"}
    return means | {"ce_recovered": ce_recovered(means), "items": len(picks)}


def ce_recovered(means: dict[str, float]) -> float | None:
    gap = means["ce_ablated"] - means["ce_clean"]
    return (means["ce_ablated"] - means["ce_spliced"]) / gap if gap else None


def _token_sums(logits: dict[str, Tensor], batch: Items) -> dict[str, Tensor]:
    device = logits["clean"].device
    real, following = batch.attention_mask[:, 1:].to(device), batch.inputs[:, 1:].to(device)
    log_probs = {name: each[:, :-1][real].log_softmax(-1) for name, each in logits.items()}
    sums = {f"ce_{name}": -each.gather(1, following[real][:, None]).sum() for name, each in log_probs.items()}
    kl = (log_probs["clean"].exp() * (log_probs["clean"] - log_probs["spliced"])).sum()
    return sums | {"kl": kl, "tokens": real.sum()}


def _output_sums(outputs: dict[str, Tensor], batch: Items) -> dict[str, Tensor]:
    if batch.lengths is not None and outputs["clean"].ndim == 3:
        outputs = {name: each[batch.attention_mask.to(each.device)] for name, each in outputs.items()}
    clean = outputs.pop("clean")
    return {"clean": clean.square().sum()} | {name: (each - clean).square().sum() for name, each in outputs.items()}
