"""Splicing in a prediction that is made from other sites than the one that it replaces."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sae_pipeline.analysis.evaluation.coding import predict, rows_at_once
from sae_pipeline.analysis.evaluation.splice import Editor, Effects, constant, effects, replacing
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.placement import decode_sparse, sparse_form
from sae_pipeline.dictionary.wiring import DecoderBlock
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import run_checked
from sae_pipeline.models.loading import load_to_measure
from sae_pipeline.models.provenance import Provenance


class OutOfOrderError(ConfigError):
    """A target is reached before the input that it is predicted from."""


class _Tap:
    """Keeps the rows of each call of a site, until they are taken."""

    def __init__(self, adapter: ModelAdapter, provenance: Provenance) -> None:
        self.adapter = adapter
        self.hooked = replacing(adapter, provenance, self._keep)
        self._rows = deque[Tensor]()

    def _keep(self, rows: Tensor) -> Tensor:
        self._rows.append(rows.clone())
        return rows

    def take(self) -> Tensor:
        if not self._rows:
            raise OutOfOrderError("a target comes before its input")
        return self._rows.popleft()


def _predict(sae: Sae, taps: Sequence[_Tap], columns: slice, targets: Tensor) -> Tensor:
    x = torch.cat([tap.take().to(targets.device) for tap in taps], 1)
    return predict(sae, x)[:, columns]


def paired_effects(
    sae: Sae, traces: Sequence[TracedRows], mean: Tensor, most_items: int, runtime: Runtime
) -> list[Effects]:
    """Of replacing a transcoder's target, or each source of a crosscoder by itself. Inputs are from clean passes.

    `traces` and `mean` are of all the paired sites.
    """
    wiring = sae.wiring
    if wiring.is_cross_layer:
        return [_cross_layer_effects(sae, traces, mean, most_items, runtime)]
    models = dict[tuple[str, str], ModelAdapter]()
    for trace in traces:
        key = (trace.provenance.set, trace.provenance.precision)
        if key not in models:
            models[key] = load_to_measure(trace.batcher.spec, str(sae.b_dec.device), key[1])
    adapters = [models[trace.provenance.set, trace.provenance.precision] for trace in traces]
    taps = [_Tap(adapters[site], traces[site].provenance) for site in wiring.read_sites]

    @contextmanager
    def splice(block: DecoderBlock, items: Items) -> Iterator[None]:
        with _all([tap.hooked for tap in taps], items):
            for adapter in dict.fromkeys(tap.adapter for tap in taps):
                run_checked(adapter, items)
        edit = partial(_predict, sae, taps, wiring.target_columns(block))
        with replacing(adapters[block.site], traces[block.site].provenance, edit)(items):
            yield

    found = []
    for block in wiring.decoders:
        site = block.site
        ablate = replacing(adapters[site], traces[site].provenance, constant(mean[wiring.sites[site]]))
        found.append(effects(adapters[site], traces[0], partial(splice, block), ablate, most_items, runtime))
    return found


def _cross_layer_effects(
    sae: Sae, traces: Sequence[TracedRows], mean: Tensor, most_items: int, runtime: Runtime
) -> Effects:
    """With every layer in place, so that each reads what the earlier ones have left."""
    wiring = sae.wiring
    adapter = load_to_measure(traces[0].batcher.spec, str(sae.b_dec.device), traces[0].provenance.precision)
    taps = [_Tap(adapter, traces[site].provenance) for site in wiring.read_sites]
    so_far = torch.zeros(0)  # what the earlier layers have written, to every target

    def predict_layer(layer: int, targets: Tensor) -> Tensor:
        nonlocal so_far
        x = taps[layer].take().to(sae.b_dec.device)
        own = torch.cat([_written_by(sae, layer, part) for part in x.split(rows_at_once(sae))])
        so_far = own + so_far if layer else own
        columns = wiring.target_columns(wiring.decoders[layer])
        predicted = so_far[:, columns] + sae.b_dec[columns]
        return (predicted + x @ sae.W_skip[columns].T if sae.config.skip else predicted).to(targets.device)

    written = [(traces[site].provenance, mean[wiring.sites[site]]) for site in wiring.written_sites]
    splices = [replacing(adapter, target, partial(predict_layer, layer)) for layer, (target, _) in enumerate(written)]
    ablations = [replacing(adapter, target, constant(own_mean)) for target, own_mean in written]
    splice = partial(_all, [*splices, *(tap.hooked for tap in taps)])
    return effects(adapter, traces[0], splice, partial(_all, ablations), most_items, runtime)


def _written_by(sae: Sae, layer: int, x: Tensor) -> Tensor:
    pattern, values = sparse_form(sae.encode_layer(layer, x))
    first = sae.wiring.latents_of(range(layer, layer + 1), sae.latents).start
    return decode_sparse(sae, replace(pattern, latents=pattern.latents + first, size=sae.latents), values)


class Layer(NamedTuple):
    transcoder: Sae
    input: Provenance
    target: Provenance
    mean: Tensor
    """Of the target."""


def all_layers_effects(layers: Sequence[Layer], trace: TracedRows, most_items: int, runtime: Runtime) -> Effects:
    """Each transcoder reads what the earlier ones have left, so their errors add up."""
    adapter = load_to_measure(trace.batcher.spec, str(layers[0].transcoder.b_dec.device), trace.provenance.precision)
    taps = [_Tap(adapter, layer.input) for layer in layers]
    splices = [
        replacing(adapter, layer.target, partial(_predict, layer.transcoder, [tap], slice(None)))
        for layer, tap in zip(layers, taps, strict=True)
    ]
    ablations = [replacing(adapter, layer.target, constant(layer.mean)) for layer in layers]
    # Taps go last, since one layer's target may be the next one's input.
    splice = partial(_all, [*splices, *(tap.hooked for tap in taps)])
    return effects(adapter, trace, splice, partial(_all, ablations), most_items, runtime)


@contextmanager
def _all(editors: Sequence[Editor], items: Items) -> Iterator[None]:
    with ExitStack() as stack:
        for editor in editors:
            stack.enter_context(editor(items))
        yield
