"""A project in a temporary folder, built without Dagster's overhead."""

import json
from contextlib import nullcontext

import yaml

from sae_pipeline.config.loading import load_project
from sae_pipeline.orchestration.steps import materialize
from sae_pipeline.planning.graph import build_graph
from sae_pipeline.runtime import Runtime


def after_waiting(meanwhile):
    """A runtime in which that happens while a step waits for its device."""
    return Runtime(lease=lambda count: (meanwhile(), nullcontext(["cpu"]))[1])


class Workbench:
    def __init__(self, root):
        self.root, self.file, self.store = root, root / "sae.yaml", root / "artifacts"
        self.settings = {}
        """The project file's content. Change it, and the next `build` writes it."""
        root.mkdir(parents=True, exist_ok=True)

    def write(self):
        text = yaml.safe_dump(json.loads(json.dumps(self.settings, default=str)), sort_keys=False)
        if not self.file.exists() or self.file.read_text() != text:
            self.file.write_text(text)
        return load_project(self.file)

    def build(self, until="reports", runtime=None):
        """Builds every stage up to `until`, and returns the keys that were not up to date."""
        stages = ["files", "datasets", "shards", "memmaps", "saes", "evals", "reports"]
        project = self.write()
        graph = build_graph(project)
        keys = [key for key, node in graph.items() if stages.index(node.stage) <= stages.index(until)]
        return [key for key in keys if materialize(project, graph, key, runtime or Runtime()).reason]

    def materialize(self, key):
        """That asset alone."""
        project = self.write()
        return materialize(project, build_graph(project), key, Runtime())

    def manifest(self, key):
        return json.loads((self.store / key / "manifest.json").read_text())
