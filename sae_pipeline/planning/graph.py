"""The project's assets and how they depend on each other."""

from dataclasses import dataclass
from typing import Any

from sae_pipeline.config.activations import ArraySet, HarvestedSet, ShardSet
from sae_pipeline.config.project import Project
from sae_pipeline.store.digests import fingerprint

STAGE_VERSIONS = {"files": 1, "datasets": 1, "shards": 1, "memmaps": 1, "saes": 1, "evals": 1, "reports": 1}
"""Raise one when its stage starts to give another result from the same inputs."""


@dataclass(frozen=True)
class Node:
    key: str
    parents: tuple[str, ...]
    settings: dict[str, Any]
    """What decides the result, apart from the inputs' content."""
    names: Any = None
    """How the project file names inputs that are fingerprinted by content, such as a model."""

    @property
    def stage(self) -> str:
        return self.key.split("/")[0]

    @property
    def name(self) -> str:
        return self.key.split("/")[1]

    @property
    def site(self) -> str:
        return self.key.split("/")[2]

    @property
    def edges(self) -> tuple[str, ...]:
        """The parents that Dagster is told of. An evaluation's fingerprint covers a report's others, whose edges
        would only tangle the picture."""
        return tuple(key for key in self.parents if self.stage != "reports" or key.startswith("evals/"))

    @property
    def code_version(self) -> str:
        """Changes with the project file alone, which is how the UI can show an asset as stale before it is built."""
        return fingerprint(STAGE_VERSIONS[self.stage], self.settings, self.names)[:12]


def build_graph(project: Project) -> dict[str, Node]:
    """Every asset by key, parents before children."""
    nodes = []
    for name, dataset in project.datasets.items():
        tokenizer = dataset.model_dump(include={"tokenizer", "revision"})
        nodes.append(Node(f"files/{name}", (), {"kind": dataset.kind}, [dataset.path, dataset.val_path]))
        nodes.append(Node(f"datasets/{name}", (f"files/{name}",), dataset.settings(), tokenizer))
    for name, config in project.activations.items():
        files, shards = f"files/{name}", f"shards/{name}"
        if isinstance(config, ArraySet):
            nodes.append(Node(files, (), {"kind": "arrays"}, {site: each.path for site, each in config.arrays.items()}))
            for site, array in config.arrays.items():
                nodes.append(Node(f"memmaps/{name}/{site}", (files,), config.settings() | array.settings()))
            continue
        if isinstance(config, ShardSet):
            nodes.append(Node(files, (), {"kind": "shards"}, config.shards))
            nodes.append(Node(shards, (files,), config.settings()))
        else:
            nodes.append(Node(shards, (f"datasets/{config.dataset}",), config.settings(), _model_names(config)))
        nodes += [Node(f"memmaps/{name}/{site}", (shards,), {}) for site in config.sites]
    for name, sae in project.saes.items():
        memmaps = tuple(f"memmaps/{source}" for source in sae.sources)
        evaluation = sae.model_dump(include={"eval_rows", "eval_items"})
        nodes.append(Node(f"saes/{name}", memmaps, sae.settings()))
        nodes.append(Node(f"evals/{name}", (f"saes/{name}", *memmaps), evaluation))
        nodes.append(Node(f"reports/{name}", (f"evals/{name}", f"saes/{name}", *memmaps), {"rows": sae.report_rows}))
    for name, variants in project.sweeps.items():
        parents = tuple(f"{stage}/{variant}" for variant in variants for stage in ("evals", "saes"))
        nodes.append(Node(f"reports/{name}", parents, {"variants": variants}))
    return {node.key: node for node in nodes}


def descendants(graph: dict[str, Node], keys: set[str]) -> set[str]:
    """The keys, and everything downstream of them."""
    found = set(keys)
    for node in graph.values():
        if not found.isdisjoint(node.parents):
            found.add(node.key)
    return found


def connected(graph: dict[str, Node], keys: list[str]) -> list[str]:
    """The keys, and any asset between two of them, without which Dagster would not run them in order."""
    chosen = set(keys)
    below, links = descendants(graph, chosen), {edge for key in keys for edge in graph[key].edges}
    return [key for key in graph if key in chosen or (key in below and key in links)]


def _model_names(config: HarvestedSet) -> dict[str, Any]:
    return config.model_dump(include={"dataset", "model", "revision", "weights"})
