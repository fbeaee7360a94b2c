"""A dataset's units as batches for a model, and the record of how a site's rows were made."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.config.activations import HarvestedSet, Site
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.models.positions import Layout
from sae_pipeline.models.subject import Items, ModelSpec, Subject
from sae_pipeline.store.units import whole_id


class Feed:
    def __init__(self, spec: ModelSpec, dataset: DatasetUnits) -> None:
        self.spec, self.dataset = spec, dataset

    def load(self, units: Sequence[int]) -> tuple[list[Any], list[int]]:
        """The items of these units in order, and the seed of each."""
        items: list[Any] = []
        seeds: list[int] = []
        for unit in units:
            own = self.dataset.items(unit)
            items += own
            seed = int.from_bytes(whole_id(self.dataset.table["id"][unit])[:8])
            seeds += range(seed, seed + len(own))
        return items, seeds

    def first(self, count: int) -> Items:
        """A sample to probe the model with. Its windows are of one length, which any model accepts."""
        items, _ = self.load(range(min(count, len(self.dataset.table))))
        if self.spec.kind == "text":
            longest = max(map(len, items))
            items = [item for item in items if len(item) == longest]
        return Items.of(self.spec, [items[at % len(items)] for at in range(count)], list(range(count)))

    def batch_size(self, device: str) -> int:
        spec, boost = self.spec, 8 if device.startswith("cuda") else 1
        if spec.config.batch_size:
            return spec.config.batch_size
        if spec.kind == "text":
            return max(1, 2048 * boost // int(spec.text["context"]))
        if spec.kind == "prompts":
            return 4
        images = int(np.clip(8 * 224**2 // (spec.resolution or 224) ** 2, 1, 32)) * boost
        return max(1, images // len(spec.config.timesteps or [0]))

    def batches(
        self, subject: Subject, items: list[Any], seeds: list[int], size: int | None = None
    ) -> Iterator[tuple[list[int], Items]]:
        """Each batch, with its items' places in `items`. Windows of like length go together, to save padding."""
        size = size or self.batch_size(subject.device)
        lengths = np.array([len(item) if self.spec.kind == "text" else 0 for item in items])
        order = np.argsort(-lengths, kind="stable")
        groups = [order] if subject.accepts_padding else np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)
        for group in groups:
            for start in range(0, len(group), size):
                places = group[start : start + size].tolist()
                yield places, Items.of(self.spec, [items[at] for at in places], [seeds[at] for at in places])


def recorded_spec(source: dict[str, Any], root: Path) -> tuple[ModelSpec, Site, Layout]:
    """The model and site of the `source` record that memmaps and checkpoints carry."""
    names = {key: source[key] for key in ("model", "weights") if source.get(key)}
    config = HarvestedSet(dataset=source["dataset"], sites={"site": source["site"]}, **names, **source["policy"])
    where = f"activations.{source['set']}"
    spec = ModelSpec(config, source["identity"], root, where, source["kind"], source["text"], source["resolution"])
    return spec, config.sites["site"], Layout(**source["layout"])
