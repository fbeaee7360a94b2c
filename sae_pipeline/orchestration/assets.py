"""One Dagster definition per step of the pipeline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import dagster as dg

from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.stage import Node
from sae_pipeline.orchestration.execution import StepRun
from sae_pipeline.orchestration.resources import GPU, OPTIONS


@dataclass(frozen=True)
class Assets:
    pipeline: Pipeline
    prefix: tuple[str, ...] = ()
    follows_file: bool = False
    """Each step reads the project file again, since a Celery worker keeps its definitions from run to run."""

    def key(self, key: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, *key.split("/")])

    def definitions(self) -> list[dg.AssetsDefinition]:
        return [self._define(nodes) for nodes in self.pipeline.steps.values()]

    def _define(self, nodes: list[Node]) -> dg.AssetsDefinition:
        lead = nodes[0]
        compute = self.pipeline.project.general.compute
        runs: dict[str, Any] = {"required_resource_keys": {GPU, OPTIONS} if lead.devices else {OPTIONS}}
        runs["pool"] = compute.gpu_pool if lead.devices else None
        if lead.op and len(nodes) == 1:
            return self._graph_asset(lead, lead.op, runs)
        outputs = {
            node.key: self.key(node.key).to_python_identifier() if len(nodes) > 1 else "result" for node in nodes
        }
        if lead.parts > 1:
            return self._in_parts(nodes, outputs, runs | {"tags": self._tags(lead.devices)})
        outs = {
            outputs[node.key]: dg.AssetOut(dagster_type=dg.Nothing, is_required=len(nodes) == 1, **self._shown(node))
            for node in nodes
        }
        edges = {outputs[node.key]: set(map(self.key, node.edges)) for node in nodes}
        return dg.multi_asset(
            name=self.key(lead.step_name or lead.key).to_python_identifier(),
            description=lead.op[1] if lead.op else lead.description,
            outs=outs,
            deps=sorted(set[dg.AssetKey]().union(*edges.values()) - {self.key(node.key) for node in nodes}),
            internal_asset_deps=edges,
            check_specs=[spec for node in nodes for spec in self._check_specs(node)],
            can_subset=len(nodes) > 1,
            op_tags=self._tags(max(node.devices for node in nodes)),
            **runs,
        )(self._body(outputs))

    def _graph_asset(self, node: Node, op: tuple[str, str], runs: dict[str, Any]) -> dg.AssetsDefinition:
        checks = self._check_specs(node)
        inputs = {f"source_{number}": self.key(parent) for number, parent in enumerate(node.edges)}
        outputs = ["result", *(check.get_python_identifier() for check in checks)]
        step = dg.op(
            name=f"{op[0]}_{self.key(node.key).to_python_identifier()}",
            description=op[1],
            ins={name: dg.In(dg.Nothing) for name in inputs},
            out={name: dg.Out(dg.Nothing, is_required=name == "result") for name in outputs},
            tags=self._tags(node.devices),
            code_version=self.pipeline.code_versions[node.key],
            **runs,
        )(self._body({node.key: "result"}))

        def compose(**parents):  # type: ignore[no-untyped-def]  # noqa: ANN003, ANN202
            return dict(zip(outputs, step(**parents), strict=True))

        ins = {name: dg.AssetIn(parent, dagster_type=dg.Nothing) for name, parent in inputs.items()}
        return dg.graph_asset(ins=ins, check_specs=checks, **self._shown(node))(compose)

    def _in_parts(self, nodes: list[Node], outputs: dict[str, str], runs: dict[str, Any]) -> dg.AssetsDefinition:
        """An op for each part, which the executor may run side by side, and then one that puts them together."""
        lead = nodes[0]
        name = self.key(lead.key).to_python_identifier()
        checks = [spec for node in nodes for spec in self._check_specs(node)]
        inputs = {f"source_{number}": self.key(parent) for number, parent in enumerate(lead.edges)}
        names = [*outputs.values(), *(check.get_python_identifier() for check in checks)]
        parts = [
            dg.op(
                name=f"{name}_part_{number + 1}",
                ins={each: dg.In(dg.Nothing) for each in inputs},
                out=dg.Out(dg.Nothing),
                retry_policy=dg.RetryPolicy(max_retries=2),  # for a worker that is lost
                **runs,
            )(self._part_body(list(outputs), number))
            for number in range(lead.parts)
        ]
        outs = {each: dg.Out(dg.Nothing, is_required=False) for each in names}
        last = dg.op(name=f"{name}_together", ins={"parts": dg.In(dg.Nothing)}, out=outs, **runs)(self._body(outputs))

        def compose(**parents):  # type: ignore[no-untyped-def]  # noqa: ANN003, ANN202
            return dict(zip(names, last(parts=[part(**parents) for part in parts]), strict=True))

        graph_ins = {each: dg.GraphIn() for each in inputs}
        graph = dg.graph(name=name, ins=graph_ins, out={each: dg.GraphOut() for each in names})(compose)
        shown = {self.key(node.key): self._shown(node) for node in nodes}
        return dg.AssetsDefinition.from_graph(
            graph,
            keys_by_input_name=inputs,
            keys_by_output_name={outputs[node.key]: self.key(node.key) for node in nodes},
            internal_asset_deps={outputs[node.key]: set(map(self.key, node.edges)) for node in nodes},
            check_specs=checks,
            can_subset=len(nodes) > 1,
        ).map_asset_specs(lambda spec: spec.replace_attributes(**shown[spec.key]))

    def _part_body(self, keys: list[str], number: int) -> Callable[..., None]:
        def run(context):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
            StepRun(self.pipeline, self.key, context).part(keys, number, reload=self.follows_file)

        return run

    def _body(self, outputs: dict[str, str]) -> Callable[..., Iterator[Any]]:
        # Unannotated, since Dagster picks the context's type, the outputs and the inputs by annotations.
        def run(context):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
            own = context if isinstance(context, dg.OpExecutionContext) else context.op_execution_context
            yield from StepRun(self.pipeline, self.key, own).events(outputs, reload=self.follows_file)

        return run

    def _shown(self, node: Node) -> dict[str, Any]:
        return {
            "key": self.key(node.key),
            "description": node.description,
            # A group per stage, since the graph labels an asset by the last part of its key alone.
            "group_name": f"{int(node.stage.order)}_{node.stage.name}",
            "kinds": {node.stage.icon},
            "code_version": self.pipeline.code_versions[node.key],
        }

    def _check_specs(self, node: Node) -> list[dg.AssetCheckSpec]:
        key = self.key(node.key)
        return [
            dg.AssetCheckSpec(check.name, asset=key, description=check.description, blocking=check.level == "block")
            for check in node.checks()
        ]

    def _tags(self, devices: int) -> dict[str, Any]:
        compute = self.pipeline.project.general.compute
        limits = {"container_config": {"resources": {"limits": {compute.gpu_resource: str(devices)}}}}
        if not devices:
            return {}
        return {"dagster-celery/queue": compute.gpu_queue, "dagster-k8s/config": limits}
