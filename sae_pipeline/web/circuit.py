"""A graph's folder: its page, `graph.json` and `metrics.json`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.analysis.circuits.graph import Graph
from sae_pipeline.analysis.circuits.influence import input_shares
from sae_pipeline.analysis.circuits.neuronpedia import graph_json
from sae_pipeline.analysis.circuits.supernodes import pinned_at_first, supernodes
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.manifest import MANIFEST
from sae_pipeline.errors import ConfigError
from sae_pipeline.web.pages import Site

FORMAT = 1
GRAPH = "graph.json"
METRICS = "metrics.json"
_STATIC = [
    "circuit/circuit.css",
    "vendor/cytoscape.min.js",
    "dom.js",
    *(f"circuit/{name}.js" for name in ("state", "boxes", "layout", "drawing", "details", "page")),
]
_MOST_NODES_SHOWN = 1500
_MOST_INPUTS_SHOWN = 40
_FEATURES_PER_FILE = 32
_EXAMPLES = 5
_TOKENS_BEFORE = 10
_TOKENS_AFTER = 5


class Circuit(Graph):
    """A graph that can write its page."""

    @classmethod
    def of(cls, graph: Graph) -> "Circuit":
        return cls(**{each.name: getattr(graph, each.name) for each in dataclasses.fields(graph)})

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes `index.html`, `graph.json` and `metrics.json` there, and returns the page's path."""
        folder = Path(folder).expanduser().absolute()
        check_free(folder)
        for earlier in (folder / "data").glob("nodes-*.js"):  # they quote the data of other transcoders
            earlier.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        write_circuit(self, folder, folder.name)
        return folder / "index.html"


def check_free(folder: Path) -> None:
    """Only an earlier graph is written over."""
    is_earlier = (folder / "data" / "circuit.js").exists() and not (folder / MANIFEST).exists()
    if folder.exists() and not is_earlier and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is no graph that was saved before. Choose another folder.")


def metrics_of(graph: Graph) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "replacement": graph.replacement,
        "completeness": graph.completeness,
        "faithfulness": graph.faithfulness,
        "token": graph.logits[0].label,
        "probability": graph.logits[0].activation,
        "active_features": graph.active_features,
        "traced_features": graph.traced_features,
        "nodes": len(graph.nodes),
        "edges": graph.matrix.nnz,
        "ablations": [each._asdict() for each in graph.ablations],
        "prompts": list(map(dataclasses.asdict, graph.by_prompt)),
    }


def write_circuit(graph: Graph, folder: Path, name: str, transcoders: dict[str, str] | None = None) -> None:
    """`transcoders` has their name and version in a project, with which `serve` can intervene."""
    groups = supernodes(graph)
    pinned = pinned_at_first(graph)
    ids = graph.ids()
    metrics = metrics_of(graph)
    site = Site(folder, fingerprint(metrics, ids, [node.label for node in graph.nodes])[:12])

    cumulative = graph.cumulative_influences()
    is_shown = graph.are("embedding", "logit")
    is_shown[np.argsort(cumulative)[:_MOST_NODES_SHOWN]] = True
    is_shown[[at for group in groups for at in group.members]] = True
    places = np.flatnonzero(is_shown)
    nodes = [
        dataclasses.asdict(graph.nodes[at]) | {"id": ids[at], "cumulative": round(cumulative[at], 4)} for at in places
    ]
    page = {
        "tokens": graph.tokens,
        "tokenIds": graph.token_ids,
        "layers": graph.layers,
        "nodes": nodes,
        "inputs": _inputs(graph, places),
        "groups": [[group.name, *(ids[at] for at in group.members)] for group in groups],
        "pinned": [ids[at] for at in pinned],
        "metrics": metrics,
        "featuresPerFile": _FEATURES_PER_FILE,
        "transcoders": transcoders,
    }
    site.write_data("circuit", page)
    _write_features(site, graph, nodes)
    (folder / GRAPH).write_text(json.dumps(graph_json(graph, name, groups, pinned)))
    durable.write_json(folder / METRICS, metrics)
    site.write_page("circuit/circuit.html", _STATIC, graph=graph)


def _inputs(graph: Graph, places: np.ndarray) -> list[list[tuple[int, float, float]]]:
    """For each of those nodes, its largest edges from the others: the source, the weight, and its share of all."""
    weights = graph.matrix[places][:, places]
    shares = input_shares(graph.matrix)[places][:, places]
    found = []
    for start, end in zip(weights.indptr, weights.indptr[1:], strict=False):
        largest = start + np.argsort(-shares.data[start:end], kind="stable")[:_MOST_INPUTS_SHOWN]
        columns = (weights.indices[largest].tolist(), weights.data[largest].tolist(), shares.data[largest].tolist())
        found.append(
            [(at, float(f"{weight:.3g}"), round(share, 4)) for at, weight, share in zip(*columns, strict=True)]
        )
    return found


def _write_features(site: Site, graph: Graph, nodes: list[dict[str, Any]]) -> None:
    """What a click shows of each node, in files that are loaded when they are needed."""
    known: dict[tuple[int, int], Any] = {}
    for first in range(0, len(nodes), _FEATURES_PER_FILE):
        described = []
        for node in nodes[first : first + _FEATURES_PER_FILE]:
            key = (node["layer"], node["index"])
            if node["kind"] == "feature" and key not in known:
                known[key] = _described(graph.feature_of(*key))
            described.append(known[key] if node["kind"] == "feature" else None)
        site.write_data(f"nodes-{first // _FEATURES_PER_FILE}", described)


def _described(feature: Any) -> dict[str, Any] | None:
    if feature is None:
        return None
    examples = []
    for example in feature.strongest_examples(_EXAMPLES):
        at = example.position
        tokens = example.tokens or []
        before, after = tokens[max(at - _TOKENS_BEFORE, 1) : at], tokens[at + 1 : at + 1 + _TOKENS_AFTER]
        examples.append(
            [float(f"{example.activation:.3g}"), "".join(before), "".join(tokens[at : at + 1]), "".join(after)]
        )
    facts = {"number": feature.number, "density": feature.density, "reliable": feature.reliable}
    return facts | {"promotes": list(feature.promotes)[:6], "examples": examples}
