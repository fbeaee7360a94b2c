"""One Dagster asset per node of the project's graph."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import dagster as dg

from sae_pipeline import demo
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.loading import load_project
from sae_pipeline.config.project import Project
from sae_pipeline.errors import ConfigError, PipelineError, TrainingError
from sae_pipeline.orchestration import metadata
from sae_pipeline.orchestration.checks import checks_for
from sae_pipeline.orchestration.console import hide_beta_notices
from sae_pipeline.orchestration.resources import GPU, OPTIONS
from sae_pipeline.orchestration.steps import Outcome, materialize
from sae_pipeline.orchestration.stopping import ending_with_run
from sae_pipeline.planning.graph import Node, build_graph
from sae_pipeline.runtime import Runtime, available_cores, format_duration


class StepFailure(dg.Failure):
    """A fault that the user can fix, shown without our traceback."""

    def __init__(self, error: PipelineError) -> None:
        super().__init__(metadata.plain(str(error)))
        self.error = error


@dataclass(frozen=True)
class Assets:
    project: Project
    graph: dict[str, Node]
    prefix: tuple[str, ...] = ()
    follows_file: bool = False
    """Each step reads the project file again, since a Celery worker keeps its definitions from run to run."""

    def key(self, key: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, *key.split("/")])

    def definitions(self) -> list[dg.AssetsDefinition]:
        return [self._define(node) for node in self.graph.values()]

    def _define(self, node: Node) -> dg.AssetsDefinition:
        key, devices = self.key(node.key), self._devices(node)
        checks = [
            dg.AssetCheckSpec(check.name, asset=key, description=check.description, blocking=check.level == "fail")
            for check in checks_for(self.project, node)
        ]
        shown: dict[str, Any] = {
            "key": key,
            "description": metadata.describe(self.project, node),
            "group_name": metadata.GROUPS[node.stage],
            "kinds": {metadata.KINDS[node.stage]},
            "code_version": node.code_version,
            "check_specs": checks,
        }
        compute, tags = self.project.general.compute, self._tags(devices)
        runs: dict[str, Any] = {"required_resource_keys": {GPU, OPTIONS} if devices else {OPTIONS}}
        runs["pool"] = compute.gpu_pool if devices else None

        # Unannotated, since Dagster picks the context's type, the outputs and the inputs by annotations.
        def run(context):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
            yield from self._run(
                node, context if isinstance(context, dg.OpExecutionContext) else context.op_execution_context
            )

        if node.stage != "saes":
            parents = [self.key(parent) for parent in node.edges]
            define: Any = dg.asset(deps=parents, op_tags=tags, dagster_type=dg.Nothing, **shown, **runs)
            return cast(dg.AssetsDefinition, define(run))

        inputs = {f"source_{number}": self.key(parent) for number, parent in enumerate(node.parents)}
        outputs = ["result", *(check.get_python_identifier() for check in checks)]
        train = dg.op(
            name=f"train_{key.to_python_identifier()}",
            description="Trains on a device that the GPU resource leases, from the last checkpoint if there is one.",
            ins={name: dg.In(dg.Nothing) for name in inputs},
            out={name: dg.Out(dg.Nothing, is_required=name == "result") for name in outputs},
            tags=tags,
            code_version=node.code_version,
            **runs,
        )(run)

        def compose(**sources):  # type: ignore[no-untyped-def]  # noqa: ANN003, ANN202
            return dict(zip(outputs, train(**sources), strict=True))

        ins = {name: dg.AssetIn(parent, dagster_type=dg.Nothing) for name, parent in inputs.items()}
        return dg.graph_asset(ins=ins, **shown)(compose)

    def _devices(self, node: Node) -> int:
        config = self.project.activations.get(node.name)
        if node.stage == "saes":
            return self.project.saes[node.name].devices
        if node.stage in ("shards", "memmaps") and isinstance(config, HarvestedSet):
            return config.devices if node.stage == "shards" or not config.keep_shards else 0
        return int(node.stage in ("evals", "reports") and node.name in self.project.saes)

    def _tags(self, devices: int) -> dict[str, Any]:
        compute = self.project.general.compute
        limits = {"container_config": {"resources": {"limits": {compute.gpu_resource: str(devices)}}}}
        return {"dagster-celery/queue": compute.gpu_queue, "dagster-k8s/config": limits} if devices else {}

    def _run(self, node: Node, context: dg.OpExecutionContext) -> Iterator[Any]:
        key = self.key(node.key)
        try:
            demo.prepare(self.project)
            latest = self._latest(node.key)
            outcome = latest._materialize(node.key, context)
        except PipelineError as error:
            raise StepFailure(error) from None
        manifest = outcome.artifact.manifest
        state = f"ready, after {format_duration(manifest.seconds)}" if outcome.reason else "up to date"
        context.log.info(f"{node.key} is {state}")
        for warning in manifest.warnings[:20] if outcome.reason else ():
            context.log.warning(metadata.plain(f"{node.key}: {warning}"))
        shown = metadata.asset_metadata(latest.project, outcome)
        hide_beta_notices()  # again: libraries reset the filters as they load
        yield dg.Output(None, metadata=shown, data_version=dg.DataVersion(manifest.fingerprint))
        current, missed = {check.name: check for check in checks_for(latest.project, node)}, []
        for check in checks_for(self.project, node):
            passed, note = current[check.name].judge(manifest) if check.name in current else (True, "No longer set")
            if not passed and check.level == "fail":
                missed.append(note)
            elif not passed:
                context.log.warning(metadata.plain(f"{node.key}: the check {check.name} did not pass: {note}"))
            severity = dg.AssetCheckSeverity.WARN if check.level == "warn" else dg.AssetCheckSeverity.ERROR
            found = {"found": metadata.plain(note)}
            yield dg.AssetCheckResult(
                passed=passed, asset_key=key, check_name=check.name, severity=severity, metadata=found
            )
        if missed:  # Dagster's own error would name the checks and not the figures
            problem = f"saes.{node.name}: {'; '.join(missed)}. Improve the SAE, or change the threshold."
            raise StepFailure(TrainingError(problem))

    def _latest(self, key: str) -> "Assets":
        if not self.follows_file:
            return self
        project = load_project(self.project.file)
        if key not in (graph := build_graph(project)):
            raise ConfigError(f"{key} is no longer in {project.file}. Reload the definitions.")
        return replace(self, project=project, graph=graph)

    def _materialize(self, key: str, context: dg.OpExecutionContext) -> Outcome:
        options = getattr(context.resources, OPTIONS)
        runtime = Runtime(
            log=context.log,
            workers=options.workers if options.workers > 0 else available_cores(),
            force=options.force,
            lease=lambda count: getattr(context.resources, GPU).lease(count, self.project.store_path, context.log),
            observe=lambda point: context.log_event(
                dg.AssetObservation(self.key(key), metadata={f"train/{name}": value for name, value in point.items()})
            ),
        )
        with ending_with_run(context):
            return materialize(self.project, self.graph, key, runtime)
