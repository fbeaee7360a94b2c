"""A project's Dagster definitions, and running them in this process."""

import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import dagster as dg
from filelock import FileLock

from sae_pipeline.config import demo
from sae_pipeline.config.project import Project
from sae_pipeline.engine.limits import available_cores
from sae_pipeline.engine.pipeline.devices import check_device_name
from sae_pipeline.engine.pipeline.disk import check_room
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.runner import SomeFailed
from sae_pipeline.errors import ConfigError, PipelineError, first_line, suggest
from sae_pipeline.orchestration.assets import Assets
from sae_pipeline.orchestration.automation import schedule_and_sensor
from sae_pipeline.orchestration.console import hide_beta_notices, plain_logger
from sae_pipeline.orchestration.execution import StepFailure
from sae_pipeline.orchestration.resources import GPU, OPTIONS, BuildOptions, GpuResource

JOB = "sae_pipeline"
_SOCKET_ROOM = 64


def _device_name(device: str | None) -> str:
    name = device or os.environ.get("SAE_DEVICE") or "auto"
    check_device_name(name)
    return name


def resources(device: str | None = None, workers: int = 0, force: bool = False) -> dict[str, Any]:
    return {GPU: GpuResource(device=_device_name(device)), OPTIONS: BuildOptions(workers=workers, force=force)}


_DEFAULT_RESOURCES: dict[str | None, dict[str, Any]] = {}


def project_definitions(
    pipeline: Pipeline, prefix: Sequence[str] = (), *, own_executor: bool = False
) -> dg.Definitions:
    hide_beta_notices()
    if not all(re.fullmatch(r"[A-Za-z0-9_]+", part) for part in prefix):
        raise ConfigError(f"key_prefix: {list(prefix)} may hold only letters, digits and underscores. Rename it.")
    project = pipeline.project
    assets = Assets(pipeline, tuple(prefix), follows_file=True)
    # Dagster merges definitions only if a shared resource key holds the very same object.
    shared = _DEFAULT_RESOURCES.setdefault(os.environ.get("SAE_DEVICE"), resources())
    if not pipeline.graph:
        return dg.Definitions(resources=shared)
    job: Any = dg.define_asset_job(
        "_".join([*prefix, JOB]),
        dg.AssetSelection.assets(*map(assets.key, pipeline.graph)),
        description="Brings every asset up to date. Whatever already is costs nothing.",
    )
    try:
        schedule, sensor = schedule_and_sensor(assets, job)
    except dg.DagsterInvalidDefinitionError:
        raise ConfigError(f"{project.file}: schedule.cron is not a cron expression. Try '0 3 * * *'.") from None
    return dg.Definitions(
        assets=assets.definitions(),
        jobs=[job],
        schedules=[schedule],
        sensors=[sensor],
        resources=shared,
        executor=_executor(project) if own_executor else None,
    )


def _executor(project: Project) -> dg.ExecutorDefinition:
    compute = project.general.compute
    if compute.executor == "celery":
        try:
            from dagster_celery import celery_executor
        except ImportError:
            raise ConfigError(f"{project.file}: `executor: celery` needs the `celery` extra. Install it.") from None
        executor: dg.ExecutorDefinition = celery_executor.configured(compute.celery, name="celery")
        return executor
    return dg.multiprocess_executor.configured(local_executor_config(project), name="multiprocess")


def local_executor_config(project: Project, preload: str = __name__) -> dict[str, Any]:
    config: dict[str, Any] = {"max_concurrent": project.general.compute.max_concurrent or min(available_cores(), 8)}
    # A fork server saves each step the import of Dagster. Its socket's path has a short limit.
    if len(tempfile.gettempdir()) < _SOCKET_ROOM:
        config["start_method"] = {"forkserver": {"preload_modules": [preload]}}
    return config


def home_instance() -> dg.DagsterInstance | None:
    """Opened by one command at a time: two that set up a new home's databases together can break them for good."""
    home = os.environ.get("DAGSTER_HOME")
    if not home:
        return None
    try:
        folder = Path(home).expanduser()
        with FileLock(folder / ".sae-pipeline.lock") if folder.is_dir() else nullcontext():
            return dg.DagsterInstance.get()
    except Exception as error:  # Dagster's, Alembic's and the database's own kinds
        raise ConfigError(
            f"DAGSTER_HOME: cannot open {home}: {first_line(error)}. Fix it, or name another folder: it holds only "
            "the run history, and no artifact."
        ) from error


def run_in_process(
    pipeline: Pipeline,
    select: str,
    device: str | None,
    workers: int,
    force: bool,
    instance: dg.DagsterInstance | None = None,
    *,
    is_planned: bool = False,
) -> dict[str, Path]:
    """With `is_planned`, the caller has already checked that the build fits on the disk."""
    project = pipeline.project
    graph = pipeline.graph
    if not graph:
        raise ConfigError(f"{project.file} defines nothing to build. Add `datasets` or `activations`.")
    hide_beta_notices()
    assets = Assets(pipeline).definitions()
    keys = _selected(select, assets, list(graph))
    definitions = dg.Definitions(
        assets=assets,
        jobs=[dg.define_asset_job(JOB)],
        resources=resources(device, workers, force),
        loggers={"plain": plain_logger},
    )
    if not is_planned:
        demo.prepare(project)
        check_room(pipeline, {key.to_user_string() for key in keys}, _device_name(device))
    try:
        _execute(definitions.resolve_job_def(JOB), pipeline, keys, instance)
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    except dg.DagsterError as error:
        raise PipelineError(first_line(error)) from error
    return {key: project.store_path / key for key in graph if dg.AssetKey(key.split("/")) in keys}


def _execute(
    job: dg.JobDefinition, pipeline: Pipeline, keys: set[dg.AssetKey], instance: dg.DagsterInstance | None
) -> None:
    try:
        job.execute_in_process({"loggers": {"plain": {}}}, instance, asset_selection=list(keys))
    except StepFailure as failure:
        error = failure.error
        if isinstance(error, SomeFailed):  # Dagster runs nothing after a failed step
            later = pipeline.descendants(error.outcomes) - pipeline.descendants(error.failed) - set(error.outcomes)
            rest = {key for key in keys if key.to_user_string() in later}
            if rest:
                _execute(job, pipeline, rest, instance)
        raise error from error.__cause__


def selected_keys(pipeline: Pipeline, select: str) -> list[str]:
    """Those of a selection in Dagster's syntax, parents first."""
    if not pipeline.graph:
        raise ConfigError(f"{pipeline.project.file} defines no assets. Add `datasets` or `activations`.")
    hide_beta_notices()
    chosen = {key.to_user_string() for key in _selected(select, Assets(pipeline).definitions(), list(pipeline.graph))}
    return [key for key in pipeline.graph if key in chosen]


def _selected(select: str, definitions: list[dg.AssetsDefinition], known: list[str]) -> set[dg.AssetKey]:
    """Each part must match something: Dagster takes an empty selection to mean everything."""
    keys: set[dg.AssetKey] = set()
    for part in select.split(","):
        try:
            if part.strip():
                matched = dg.AssetSelection.from_string(part.strip()).resolve(definitions)
            else:
                matched = set()
        except Exception:  # both of its parsers raise their own kinds
            matched = set()
        if not matched:
            raise ConfigError(f"The selection {part!r} matches no asset. {suggest(part.strip('*+ '), known)}")
        keys |= matched
    return keys
