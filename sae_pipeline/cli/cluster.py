"""The commands that build on several machines."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from sae_pipeline.cli.options import Device, ProjectFile, Select
from sae_pipeline.config.finding import current_project, existing_project
from sae_pipeline.engine.cluster.calls import Call, open_calls
from sae_pipeline.engine.pipeline.devices import lease
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.runner import run_part
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError, PipelineError, suggest
from sae_pipeline.stages import pipeline_of


def submit(project: ProjectFile = None, select: Select = "*", device: Device = "auto") -> None:
    """Run `build` as a Slurm job on all the nodes that it needs. It resumes after a pre-emption or its time limit."""
    from sae_pipeline.orchestration import slurm

    job = slurm.submit(pipeline_of(current_project(project)), select, device)
    print(f"Submitted job {job.job_id}. Its log will be {job.paths.stdout}")


def join(
    node: Annotated[int, typer.Option(min=1, help="This machine's number. The one that runs the build is 0.")],
    name: Annotated[str | None, typer.Argument(help="An SAE or a set, to join only its next step and exit.")] = None,
    project: ProjectFile = None,
    device: Device = "auto",
) -> None:
    """Lend this machine to each step that has a `cluster`, until you stop it."""
    pipeline = pipeline_of(existing_project(project))
    log = Runtime().log
    wanted = _keys_named(pipeline, name, node) if name else None
    log.info(f"Waiting for {' or '.join(sorted(wanted)) if wanted else 'a step'} to call for node {node}")
    answered: set[Path] = set()
    while True:
        for file, call in open_calls(pipeline.store):
            if file in answered or node >= call.nodes or (wanted and wanted.isdisjoint(call.keys)):
                continue
            answered.add(file)
            log.info(f"Joining {call.keys[0]} as node {node}")
            if wanted:
                return _answer(file, call, pipeline, node, device)
            try:
                _answer(file, call, pipeline, node, device)
            except PipelineError as error:
                log.error(f"Error: {error}")
        time.sleep(0.5)


def _keys_named(pipeline: Pipeline, name: str, node: int) -> set[str]:
    project = pipeline.project
    if name in project.saes:
        keys = [f"saes/{name}"]
    elif name in project.activations:
        keys = [f"shards/{name}", *(f"saes/{each}" for each in project.saes if name in project.streamed_sets(each))]
    else:
        raise ConfigError(f"There is no SAE or set {name!r}. {suggest(name, [*project.saes, *project.activations])}")
    nodes = max(pipeline.graph[key].machines for key in keys)
    if node >= nodes:
        raise ConfigError(f"{pipeline.graph[keys[0]].where}.cluster.nodes is {nodes}, so --node must be below that.")
    return set(keys)


def _answer(file: Path, call: Call, pipeline: Pipeline, node: int, device: str) -> None:
    log = Runtime().log
    with tempfile.TemporaryDirectory() as own_locks:  # the step may hold the CPU of this very machine
        runtime = Runtime(lease=lambda count: lease(device, count, Path(own_locks), log))
        if call.kind == "part":
            return run_part(pipeline.reloaded(), call.keys, node, runtime, is_helping=True)

        from sae_pipeline.dictionary.training.job import Launch
        from sae_pipeline.dictionary.training.launch import join_launch

        task = Launch.model_validate(call.task)
        with runtime.lease(task.devices) as devices:
            join_launch(file, task, node, devices, log)
