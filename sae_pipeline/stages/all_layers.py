"""`evals/<name>` of transcoders by layer: the model with all of them in place at once."""

import json
from typing import Any

from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.checks import FINITE, NOT_EMPTY, Check
from sae_pipeline.engine.pipeline.stage import Build, Node, Stage
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.sae_reader import SaeReader
from sae_pipeline.stages.saes.as_parent import open_checkpoint, version_of

FORMAT = 1


def stacks_of(name: str, project: Project) -> list[list[str]]:
    """The transcoders that differ only in their layer, and whose sites are all in one run of a model."""
    alike: dict[str, list[str]] = {}
    for variant, values in project.sweeps[name].items():
        if "layer" in values and project.saes[variant].target and project.saes[variant].eval_items:
            alike.setdefault(json.dumps(values | {"layer": None}), []).append(variant)

    def fit_together(variants: list[str]) -> bool:
        pairs = [project.saes[each].paired(project.saes[each].sources[0]) for each in variants]
        sets = {site.partition("/")[0] for pair in pairs for site in pair}
        return len({target for _, target in pairs}) == len(pairs) > len(sets) == 1

    return list(filter(fit_together, alike.values()))


class AllLayersNode(Node):
    description = "The effect on the model of putting every layer's transcoder in place at once."

    def __init__(self, stage: Stage, name: str, stacks: list[list[SaeReader]], project: Project) -> None:
        """`stacks` has the layers' own evaluations, which know their rows."""
        self._stacks = stacks
        readers = [reader for stack in self._stacks for reader in stack]
        self._swept = project.sweeps[name]
        settings = {reader.name: reader.config.eval_items for reader in readers}
        super().__init__(stage, name, settings, dict.fromkeys(key for each in readers for key in each.parents))
        self.fingerprinted = tuple(dict.fromkeys(key for each in readers for key in each.fingerprinted))
        self.edges = tuple(each.checkpoint for each in readers)
        self.where = f"saes.{name}"
        self.devices = max(each.devices for each in readers)

    def parent_input(self, parent: Manifest) -> str:
        return version_of(parent)

    def checks(self) -> list[Check]:
        return [NOT_EMPTY, FINITE]

    def build(self, build: Build) -> None:
        from sae_pipeline.analysis.evaluation.build import METRICS

        draft = build.draft(self.key)
        found = [self._judge(stack, build) for stack in self._stacks]
        durable.write_json(draft.folder / METRICS, {"format": FORMAT, "ablation": "mean", "all_layers": found})
        draft.manifest.warnings += [
            f"Nothing was measured, since {each['absent']}." for each in found if "absent" in each
        ]
        numbers = {key: value for key, value in found[0].items() if isinstance(value, int | float)}
        Measured(metrics=numbers if len(found) == 1 else {}).add_to(draft.manifest)
        draft.manifest.work = {"computed": sum(each.get("items", 0) for each in found), "reused": 0}

    def _judge(self, stack: list[SaeReader], build: Build) -> dict[str, Any]:
        from sae_pipeline.analysis.evaluation.paired_splice import Layer, OutOfOrderError, all_layers_effects

        pairs = []
        for reader in stack:
            sources, traces = reader.rows(build)
            sites = reader.config.paired(reader.config.sources[0])
            read, predicted = filter(None, map(traces.get, sites))
            source = sources[sites[0]]
            pairs.append((read, predicted.provenance, source.targets(source.train.stats.mean)))
        swept = {key: value for key, value in self._swept[stack[0].name].items() if key != "layer"}
        record = {"swept": swept, "layers": [self._swept[reader.name]["layer"] for reader in stack]}
        trace = pairs[0][0]
        with stack[0].leased(build, [trace]) as device:
            layers = [
                Layer(open_checkpoint(build, reader.checkpoint).to(device), read.provenance, target, mean)
                for reader, (read, target, mean) in zip(stack, pairs, strict=True)
            ]
            try:
                return record | all_layers_effects(layers, trace, stack[0].config.eval_items, build.runtime)[0]
            except OutOfOrderError as error:
                return record | {"absent": str(error)}
