"""Running a step inside Dagster, and reporting its assets and checks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg

from sae_pipeline.config import demo
from sae_pipeline.engine.limits import available_cores
from sae_pipeline.engine.pipeline.checks import blockage
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.runner import Outcome, SomeFailed, run_part, run_step
from sae_pipeline.engine.pipeline.stage import Node
from sae_pipeline.engine.progress import format_duration
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import CheckError, ConfigError, PipelineError
from sae_pipeline.orchestration.console import hide_beta_notices
from sae_pipeline.orchestration.metadata import asset_metadata, plain
from sae_pipeline.orchestration.observations import Observer
from sae_pipeline.orchestration.resources import GPU, OPTIONS
from sae_pipeline.orchestration.stopping import ending_with_run


class StepFailure(dg.Failure):
    """A fault that the user can fix, shown without our traceback."""

    def __init__(self, error: PipelineError) -> None:
        super().__init__(plain(str(error)), allow_retries=False)
        self.error = error


@dataclass(frozen=True)
class StepRun:
    defined: Pipeline
    """As Dagster loaded it, which may be before the last edit of the project file."""
    asset_key: Callable[[str], dg.AssetKey]
    context: dg.OpExecutionContext

    def events(self, outputs: Mapping[str, str], *, reload: bool) -> Iterator[Any]:
        """`outputs` has the name of each asset's output."""
        keys = [key for key in outputs if len(outputs) == 1 or self.asset_key(key) in self.context.selected_asset_keys]
        partly: SomeFailed | None = None
        try:
            demo.prepare(self.defined.project)
            pipeline = self.defined.reloaded() if reload else self.defined
            only_checked = self._only_checked(pipeline, [key for key in outputs if key not in keys])
            outcomes = self._run(pipeline, keys)
        except SomeFailed as error:
            partly = error
            outcomes = error.outcomes
        except PipelineError as error:
            raise StepFailure(error) from None
        failures = []
        for key, manifest in only_checked.items():
            yield from self._check_results(pipeline.graph[key], manifest, only_selected=True)
            failure = blockage(pipeline.graph[key].checks(), manifest)
            if failure:
                failures.append(f"{pipeline.graph[key].where}: {failure}")
        for key in (key for key in keys if key in outcomes):
            node = pipeline.graph[key]
            outcome = outcomes[key]
            manifest = outcomes[key].artifact.manifest
            self._log(outcome)
            shown = asset_metadata(node, pipeline.store.path(key), outcome)
            outcome.artifact.close()  # or a failure's traceback would keep it from `gc`
            hide_beta_notices()  # again: libraries reset the filters as they load
            yield dg.Output(None, outputs[key], metadata=shown, data_version=dg.DataVersion(manifest.fingerprint))
            yield from self._check_results(node, manifest, only_selected=len(outputs) > 1)
            failure = blockage(node.checks(), manifest)
            if failure:
                failures.append(f"{node.where}: {failure}")
        if partly:
            raise StepFailure(partly)
        if failures:  # Dagster's own error would name the checks and not the figures
            raise StepFailure(CheckError(" ".join(failures)))

    def part(self, keys: list[str], number: int, *, reload: bool) -> None:
        """One of the parts that come before `events`."""
        selected = [key for key in keys if self.asset_key(key) in self.context.selected_asset_keys]
        try:
            demo.prepare(self.defined.project)
            pipeline = self.defined.reloaded() if reload else self.defined
            _check_still_defined(pipeline, selected)
            if selected and number < pipeline.graph[pipeline.graph[selected[0]].step].parts:
                with ending_with_run(self.context):
                    run_part(pipeline, selected, number, self._runtime(pipeline))
        except PipelineError as error:
            raise StepFailure(error) from None
        except dg.DagsterExecutionInterruptedError:  # Dagster would take it for a lost worker, and try again
            raise StepFailure(PipelineError("Stopped. Finished segments are kept.")) from None

    def _only_checked(self, pipeline: Pipeline, unselected: list[str]) -> dict[str, Manifest]:
        """The stored manifests of the assets whose checks were selected without them."""
        if unselected:
            checked = {check.asset_key for check in self.context.selected_asset_check_keys}
        else:
            checked = set()
        keys = [key for key in unselected if self.asset_key(key) in checked]
        _check_still_defined(pipeline, keys)
        return {key: pipeline.store.require(key).manifest for key in keys}

    def _run(self, pipeline: Pipeline, keys: list[str]) -> dict[str, Outcome]:
        _check_still_defined(pipeline, keys)
        context = self.context
        observer = Observer(context, self.asset_key)
        runtime = replace(
            self._runtime(pipeline),
            observe=lambda point: observer.observe(pipeline.graph[keys[0]], point),
            observe_asset=lambda key, point: observer.observe(pipeline.graph[key], point),
        )
        outcomes: dict[str, Outcome] = {}
        with ending_with_run(context), observer.watching():
            for step in dict.fromkeys(pipeline.graph[key].step for key in keys):  # an edit may have split the step
                outcomes |= run_step(pipeline, [key for key in keys if pipeline.graph[key].step == step], runtime)
        return outcomes

    def _runtime(self, pipeline: Pipeline) -> Runtime:
        options = getattr(self.context.resources, OPTIONS)
        return Runtime(
            log=self.context.log,
            workers=options.workers if options.workers > 0 else available_cores(),
            force=options.force,
            lease=lambda count: self._lease(pipeline, count),
        )

    def _lease(self, pipeline: Pipeline, count: int) -> Any:
        resource = getattr(self.context.resources, GPU, None)
        if resource is None:
            raise ConfigError(f"{pipeline.project.file} now gives this step a device. Reload the definitions.")
        return resource.lease(count, pipeline.store.root, self.context.log)

    def _log(self, outcome: Outcome) -> None:
        manifest = outcome.artifact.manifest
        state = f"ready, after {format_duration(manifest.seconds)}" if outcome.reason else "up to date"
        self.context.log.info(f"{manifest.key} is {state}")
        for warning in manifest.warnings[:20] if outcome.reason else ():
            self.context.log.warning(plain(f"{manifest.key}: {warning}"))

    def _check_results(self, node: Node, manifest: Manifest, *, only_selected: bool) -> Iterator[dg.AssetCheckResult]:
        """Of the checks that Dagster knows, by the limits that the project file now has."""
        current = {check.name: check for check in node.checks()}
        key = self.asset_key(node.key)
        for check in self.defined.graph[node.key].checks():
            if only_selected and dg.AssetCheckKey(key, check.name) not in self.context.selected_asset_check_keys:
                continue
            if check.name in current:
                passed, note = current[check.name].judge(manifest)
            else:
                passed = True
                note = "It no longer applies"
            if not passed and check.level != "block":
                self.context.log.warning(plain(f"{node.key}: the check {check.name} did not pass: {note}"))
            severity = dg.AssetCheckSeverity.WARN if check.level == "warn" else dg.AssetCheckSeverity.ERROR
            yield dg.AssetCheckResult(
                passed=passed, asset_key=key, check_name=check.name, severity=severity, metadata={"found": plain(note)}
            )


def _check_still_defined(pipeline: Pipeline, keys: list[str]) -> None:
    for key in keys:
        if key not in pipeline.graph:
            raise ConfigError(f"{key} is no longer in {pipeline.project.file}. Reload the definitions.")
