"""A graph in the JSON that Neuronpedia and circuit-tracer's viewer read."""

import re
from typing import Any

import numpy as np

from sae_pipeline.analysis.circuits.graph import Graph, Node
from sae_pipeline.analysis.circuits.supernodes import Supernode
from sae_pipeline.models.hook_names import lens_name

MOST_LINKS = 200_000
_TYPES = {
    "feature": "cross layer transcoder",  # also for one that writes a single layer
    "error": "mlp reconstruction error",
    "embedding": "embedding",
    "logit": "logit",
}


def graph_json(graph: Graph, slug: str, groups: list[Supernode], pinned: list[int]) -> dict[str, Any]:
    """It has the most influential links, if there are very many."""
    ids = graph.ids()
    cumulative = graph.cumulative_influences().tolist()
    edges: np.ndarray = graph.edges
    if len(edges) > MOST_LINKS:
        edges = edges[np.sort(np.argpartition(graph.edge_influences(), -MOST_LINKS)[-MOST_LINKS:])]
    first_logit = graph.logits[0]
    metadata = {
        "slug": re.sub(r"[^a-z0-9_-]+", "-", slug.lower()),
        "scan": lens_name(graph.model).rpartition("/")[2],
        "prompt": graph.prompt,
        "prompt_tokens": graph.tokens,
        "node_threshold": min(max(cumulative), 0.8),
        "schema_version": 1,  # a feature's number is the pairing of its layer and index
        "info": {"generator": {"name": "sae-pipeline"}},
    }
    grouped = [at for group in groups for at in group.members]
    return {
        "metadata": metadata,
        "qParams": {
            "pinnedIds": [ids[at] for at in (*pinned, *grouped)],
            "supernodes": [[group.name, *(ids[at] for at in group.members)] for group in groups],
            "linkType": "both",
            "clickedId": "",
            "sg_pos": "",
        },
        "nodes": [
            _node_json(node, name, share) | {"is_target_logit": node is first_logit}
            for node, name, share in zip(graph.nodes, ids, cumulative, strict=True)
        ],
        "links": [
            {"source": ids[source], "target": ids[target], "weight": float(f"{weight:.6g}")}
            for source, target, weight in edges.tolist()
        ],
    }


def _node_json(node: Node, name: str, cumulative: float) -> dict[str, Any]:
    layer, index, _ = name.split("_")
    feature = int(index)
    label = node.label or ""
    if node.kind == "feature":
        feature += (node.layer + feature) * (node.layer + feature + 1) // 2
    elif node.kind == "embedding":
        feature = node.position
    elif node.kind == "logit":
        label = f'Output "{node.label}" (p={node.activation:.3f})'
    return {
        "node_id": name,
        "jsNodeId": f"{layer}_{index}-{0 if node.kind == 'feature' else node.position}",
        "feature": feature,
        "layer": layer,
        "ctx_idx": node.position,
        "feature_type": _TYPES[node.kind],
        "clerp": label,
        "token_prob": node.activation if node.kind == "logit" else 0.0,
        "activation": node.activation if node.kind == "feature" else None,
        "influence": None if node.kind == "logit" else cumulative,
    }
