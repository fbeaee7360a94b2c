"""An SAE's codes for any number of inputs, of any length."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.analysis.inference.inputs import batch_of
from sae_pipeline.config.activations import Site
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.batcher import batch_places
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.long_texts import first_windows, frame_of, with_later_windows
from sae_pipeline.models.positions import Layout, eligible, pool

_MOST_CODES = 1 << 26
"""In one batch."""


class Encoder:
    """Its methods take the spec and the items that `each_item` gives."""

    def __init__(self, adapter: ModelAdapter, sae: Sae, site: Site, layout: Layout) -> None:
        self._adapter = adapter
        self._sae = sae
        self._site = site
        self._layout = layout

    def codes(self, spec: ModelSpec, items: list[Any]) -> Tensor:
        """[items, positions, latents]. A text that the model cannot take at once is run in windows."""
        longest = self._adapter.longest
        before, after = frame_of(spec)
        windows = [
            self._windows(spec, item) if longest and spec.modality.length(item) > longest else [item] for item in items
        ]
        by_window = dict(self._each(spec, [window for own in windows for window in own]))
        numbers = iter(range(len(by_window)))
        joined = []
        for own in windows:
            parts = [by_window.pop(next(numbers)) for _ in own]
            if len(parts) > 1:  # only the outermost special tokens are the text's own
                bodies = [part[before : len(part) - after] for part in parts]
                parts = [parts[0][:before], *bodies, parts[-1][len(parts[-1]) - after :]]
            joined.append(torch.cat(parts))
        return torch.nn.utils.rnn.pad_sequence(joined, batch_first=True)

    def largest(self, spec: ModelSpec, items: list[Any]) -> Tensor:
        """[items, latents]: each latent's largest code. Texts are cut into windows as they were for training."""
        windows = [(at, window) for at, item in enumerate(items) for window in self._windows(spec, item)]
        largest = torch.zeros((len(items), self._sae.latents), device=self._sae.b_dec.device)
        for number, codes in self._each(spec, [window for _, window in windows]):
            owner = windows[number][0]
            largest[owner] = torch.maximum(largest[owner], codes.abs().flatten(0, -2).amax(0))
        return largest

    def _windows(self, spec: ModelSpec, item: Any) -> list[Any]:
        length = spec.modality.length(item)
        if not spec.modality.has_tokens or spec.takes_documents:
            return [item]
        context = min(spec.text["context"], self._adapter.longest or length)
        if length <= context:
            return [item]
        if spec.config.positions in ("class", "pooled"):  # a chat, which is cut as its dataset cuts it
            return [spec.modality.tokens_at(item, np.arange(context))]
        before, after = frame_of(spec)
        room = context - before - after
        head, body, tail = np.split(np.arange(length), [before, length - after])
        places = (np.concatenate([head, body[start : start + room], tail]) for start in range(0, len(body), room))
        return [spec.modality.tokens_at(item, own) for own in places]

    def _each(self, spec: ModelSpec, items: list[Any]) -> Iterator[tuple[int, Tensor]]:
        """Each item's number, and its codes without padding."""
        windows = first_windows(spec, items)
        lengths = list(map(spec.modality.length, windows))
        is_per_token = spec.modality.has_tokens and spec.config.positions != "pooled" and not self._layout.positions
        most = max(_MOST_CODES // (self._sae.latents * max(lengths)), 1) if is_per_token else len(items)
        for batched in batch_places(self._adapter, lengths):
            for places in (batched[start : start + most] for start in range(0, len(batched), most)):
                batch = batch_of(spec, [windows[at] for at in places], places)
                codes = self.of_batch(batch, [items[at] for at in places] if spec.takes_documents else None)
                is_cut = is_per_token and "pad_to" not in spec.text
                for at, own in zip(places, codes, strict=True):
                    yield at, own[: lengths[at]] if is_cut else own

    def of_batch(self, batch: Items, documents: list[Any] | None = None) -> Tensor:
        """`documents` are the whole texts, where the batch has only their first windows."""
        spec = self._adapter.spec
        sites = {"site": self._site}
        signals = capture(self._adapter, sites, batch)
        if documents:
            signals = with_later_windows(self._adapter, sites, documents, batch, signals)
        signal = signals["site"].float().to(self._sae.b_dec.device)
        check_width(signal, self._site, self._sae.width)
        mask = eligible(spec, self._layout, batch)[:, None].to(signal.device)
        if spec.config.positions == "pooled":
            codes = self._sae.encode(pool(signal, mask, spec.normalizes))
        else:
            codes = self._sae.encode(signal) * mask[..., None]
        return codes[:, 0] if self._adapter.timesteps[0] < 0 else codes


def check_width(rows: Tensor, site: Site, width: int) -> None:
    if rows.shape[-1] != width:
        raise ConfigError(
            f"This SAE takes rows of width {width}, and {site.module} has {rows.shape[-1]}. "
            "Attach it to the model and site that it was trained on."
        )
