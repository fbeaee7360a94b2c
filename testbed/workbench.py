"""A project in a temporary folder, built without Dagster's overhead."""

import json
from contextlib import nullcontext

import yaml

from sae_pipeline.config.loading import load_project
from sae_pipeline.engine.pipeline.runner import materialize, run_step
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.stages import pipeline_of


def after_waiting(meanwhile):
    """A runtime in which that happens while a step waits for its device."""
    return Runtime(lease=lambda count: (meanwhile(), nullcontext(["cpu"]))[1])


class Workbench:
    def __init__(self, root):
        self.root = root
        self.file = root / "sae.yaml"
        self.store = root / "artifacts"
        self.settings = {}
        """The project file's content. Change it, and the next `build` writes it."""
        root.mkdir(parents=True, exist_ok=True)

    def write(self):
        text = yaml.safe_dump(json.loads(json.dumps(self.settings, default=str)), sort_keys=False)
        if not self.file.exists() or self.file.read_text() != text:
            self.file.write_text(text)
        return load_project(self.file)

    def pipeline(self):
        return pipeline_of(self.write())

    def build(self, until="reports", runtime=None):
        """Builds every stage up to `until`, and returns the keys that were not up to date."""
        pipeline = self.pipeline()
        built = []
        for nodes in pipeline.steps.values():
            keys = [node.key for node in nodes if node.stage.order <= pipeline.stages[until].order]
            if keys:
                outcomes = run_step(pipeline, keys, runtime or Runtime())
                built += [key for key, outcome in outcomes.items() if outcome.reason]
        return built

    def materialize(self, key, runtime=None):
        """That asset alone."""
        return materialize(self.pipeline(), key, runtime or Runtime())

    def checks(self, key):
        """Each check's verdict on the published version."""
        pipeline = self.pipeline()
        return {check.name: check.judge(pipeline.store.require(key).manifest) for check in pipeline.graph[key].checks()}

    def manifest(self, key):
        return json.loads((self.store / key / "manifest.json").read_text())
