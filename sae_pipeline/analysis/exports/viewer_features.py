"""Labels and examples in the files that circuit-tracer's viewer reads, in a set's folder `features`."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sae_pipeline.analysis.features.reader import Example, Feature
from sae_pipeline.analysis.features.selection import STRONGEST

FOLDER = "features"
_TOKENS_AROUND = 16
_EXAMPLES = STRONGEST + 8


class ViewerFeatures:
    """Each layer has one file, in which each feature is its length in four bytes and then its gzipped JSON."""

    def __init__(self, set_folder: Path) -> None:
        self._folder = set_folder / FOLDER
        self._index: dict[int, dict[str, Any]] = {}

    def add_layer(self, layer: int, name: str, features: Iterable[Feature], histograms: list[list[int]]) -> None:
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"layer_{layer}.bin"
        offsets = [0]
        with path.open("wb") as file:
            for index, (feature, histogram) in enumerate(zip(features, histograms, strict=True)):
                packed = gzip.compress(json.dumps(_described(name, index, feature, histogram)).encode(), 6, mtime=0)
                file.write(len(packed).to_bytes(4, "little") + packed)
                offsets.append(file.tell())
        self._index[layer] = {"filename": path.name, "offsets": offsets}

    def finish(self) -> None:
        if self._index:
            (self._folder / "index.json.gz").write_bytes(gzip.compress(json.dumps(self._index).encode(), mtime=0))


def _described(name: str, index: int, feature: Feature, histogram: list[int]) -> dict[str, Any]:
    examples = list(map(_example, feature.strongest_examples(_EXAMPLES)))
    # The viewer has no place for a label, so the first heading carries it.
    groups = {f"Strongest{f': {feature.label}' if feature.label else ''}": examples[:STRONGEST]}
    groups["Weaker"] = examples[STRONGEST:]
    return {
        "transcoder_id": name,
        "index": index,
        "label": feature.label,
        "examples_quantiles": [{"quantile_name": title, "examples": own} for title, own in groups.items() if own],
        "top_logits": list(feature.promotes),
        "bottom_logits": list(feature.suppresses),
        "act_min": 0.0,
        "act_max": feature.max,
        "quantile_values": [feature.max * (bar + 1) / len(histogram) for bar in range(len(histogram))],
        "histogram": histogram,
        "activation_frequency": feature.density,
    }


def _example(example: Example) -> dict[str, Any]:
    first = max(example.position - _TOKENS_AROUND, 0)
    tokens = (example.tokens or [])[first : example.position + _TOKENS_AROUND + 1]
    return {
        "tokens": tokens,
        "tokens_acts_list": [round(example.activations.get(first + at, 0.0), 4) for at in range(len(tokens))],
        "train_token_ind": example.position - first,
        "is_repeated_datapoint": False,
    }
