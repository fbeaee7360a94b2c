"""The circuit that several prompts share: the features that most of their graphs have, at any position."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sae_pipeline.analysis.circuits.graph import Graph, PromptScores
from sae_pipeline.analysis.circuits.interventions import Change


def shared_circuit(graphs: Sequence[Graph], probability_after: Callable[[Graph, list[Change]], float]) -> Graph:
    """It is drawn on the first of these pruned graphs, and has the means of their scores.

    `probability_after` gives that of a graph's first logit in the real model, after some changes.
    """
    counts = Counter(
        feature for graph in graphs for feature in {(n.layer, n.index) for n in graph.nodes if n.kind == "feature"}
    )
    shared = {feature for feature, count in counts.items() if 2 * count > len(graphs)}

    by_prompt = []
    for graph in graphs:
        removals = [
            Change(node.layer, node.position, node.index or 0, 0)
            for node in graph.nodes
            if node.kind == "feature" and (node.layer, node.index) in shared
        ]
        logit = graph.logits[0]
        scores = (graph.replacement, graph.completeness, graph.faithfulness)
        after = probability_after(graph, removals)
        by_prompt.append(PromptScores(graph.prompt, str(logit.label), *scores, logit.activation or 0, after))

    first = graphs[0]
    nodes = [replace(n, prompts=counts[n.layer, n.index]) if n.kind == "feature" else n for n in first.nodes]
    is_kept = np.array([node.kind != "feature" or (node.layer, node.index) in shared for node in nodes])
    checked = [graph.faithfulness for graph in graphs if graph.faithfulness is not None]
    return replace(
        first,
        nodes=nodes,
        replacement=float(np.mean([graph.replacement for graph in graphs])),
        completeness=float(np.mean([graph.completeness for graph in graphs])),
        faithfulness=float(np.mean(checked)) if checked else None,
        by_prompt=by_prompt,
    ).only(is_kept)
