"""What the schedule and the sensor request. Both work from the planner and the run history, and keep no cursor."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import dagster as dg

from sae_pipeline.config import demo
from sae_pipeline.engine.pipeline.freshness import RETRY
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.plan import LOST_LINK, Plan, make_plan
from sae_pipeline.engine.store.store import Store, published_ns
from sae_pipeline.errors import DataError
from sae_pipeline.orchestration.assets import Assets
from sae_pipeline.orchestration.metadata import THRESHOLDS, plain, thresholds_of

AUTOMATIC = "sae_pipeline/automatic"
REASON = "sae_pipeline/reason"
_HISTORY = 200
_SILENT_SECONDS = 600
_LAUNCH_SECONDS = 30
_Status = dg.DagsterRunStatus


@dataclass
class _Run:
    record: dg.RunRecord
    keys: set[str]

    @property
    def began(self) -> float:
        """A change before this is one that the run saw."""
        return self.record.start_time or self.record.create_timestamp.timestamp()


def decide(
    assets: Assets, job: str, asker: str, instance: dg.DagsterInstance, log_error: Callable[[str], None]
) -> dg.RunRequest | dg.SkipReason:
    demo.prepare(assets.pipeline.project)
    pipeline = assets.pipeline.reloaded()  # the definitions may be older than the file
    runs = _recent_runs(assets, job, instance)
    active = next((run for run in runs if _in_flight(run, instance, pipeline.store)), None)
    if active:
        return dg.SkipReason(f"Waiting for run {active.record.dagster_run.run_id[:8]} to finish.")
    plan = _plan_with_bounded_retries(pipeline, runs)
    reasons = plan.reasons | dict.fromkeys(_unjudged(plan, assets, instance), "its thresholds changed")
    holds = {key: why for key in reasons if (why := _hold(key, plan, runs, assets))} | plan.errors
    blocked = pipeline.descendants(key for key, node in pipeline.graph.items() if plan.failing.keys() & node.parents)
    held = pipeline.descendants(holds)
    problems = plain(" ".join(plan.errors.values()))
    wanted = [key for key in pipeline.graph if key in reasons and key not in held and key not in blocked]
    if wanted:
        reason = plain(f"{wanted[0]}: {reasons[wanted[0]]}")[:200]
        if plan.errors:
            log_error(problems)
        other = _asked_first(pipeline.store, job, asker)
        if other:
            return dg.SkipReason(f"The {other} has just asked for a run.")
        selection = [assets.key(key) for key in pipeline.connected(wanted)]
        return dg.RunRequest(asset_selection=selection, tags={AUTOMATIC: "true", REASON: reason})
    if plan.errors:
        raise DataError(problems)
    notes = [f"{key} fails a check, so nothing after it is built: {why}" for key, why in plan.failing.items()]
    notes += [f"{key} {holds[key]}." for key in holds if held.isdisjoint(pipeline.graph[key].parents)]
    return dg.SkipReason(" ".join(notes[:5]) or "Everything is up to date.")


def _plan_with_bounded_retries(pipeline: Pipeline, runs: list[_Run]) -> Plan:
    """A run that skips an unreadable file succeeds, so a file that stays unreadable would start one at every tick."""
    plan = make_plan(pipeline)
    most = pipeline.project.general.schedule.max_attempts
    given_up = {
        key
        for key, reason in plan.reasons.items()
        if reason == RETRY and sum(key in run.keys and run.began > plan.newest_ns[key] / 1e9 for run in runs) >= most
    }
    if not given_up:
        return plan
    return make_plan(pipeline, no_retry=given_up)


def _unjudged(plan: Plan, assets: Assets, instance: dg.DagsterInstance) -> list[str]:
    """Up-to-date assets whose last run judged other thresholds than the project file has now."""
    graph = plan.pipeline.graph
    defined = assets.pipeline.graph
    keys = [
        key
        for key, node in graph.items()
        if key in defined and key not in plan.reasons and any(check.level == "block" for check in node.checks())
    ]
    events = instance.get_latest_materialization_events([assets.key(key) for key in keys]) if keys else {}

    def judged(key: str) -> object:
        event = events.get(assets.key(key))
        entry = event and event.asset_materialization and event.asset_materialization.metadata.get(THRESHOLDS)
        return entry.value if entry else ""

    return [key for key in keys if judged(key) != thresholds_of(graph[key])]


def _asked_first(store: Store, job: str, asker: str) -> str | None:
    """A run shows in the history only after the tick that asks for it, so each asker leaves a mark for the other."""
    marks = store.cache(f"ticks/{job}")
    with store.file_lock("ticks"):
        for mark in marks.glob("*"):
            if mark.name != asker and abs(time.time() - mark.stat().st_mtime) < _LAUNCH_SECONDS:
                return mark.name
        marks.mkdir(parents=True, exist_ok=True)
        (marks / asker).touch()
    return None


def _hold(key: str, plan: Plan, runs: list[_Run], assets: Assets) -> str | None:
    """Why an out-of-date asset is left alone for now."""
    node = plan.pipeline.graph[key]
    settings = plan.pipeline.project.general.schedule
    changed = plan.newest_ns[key] / 1e9
    if key not in assets.pipeline.graph:
        return "is new in the project file; reload the definitions"
    if node.manual_because and plan.reasons.get(key) != LOST_LINK:
        return f"is out of date, and {node.manual_because}"
    if abs(time.time() - changed) < settings.settle_seconds:
        return f"is waiting for its files to settle for {settings.settle_seconds:g} s"
    failures = 0
    related = {key, *plan.pipeline.ancestors(key)}
    for run in (run for run in runs if not run.keys.isdisjoint(related)):
        status = run.record.dagster_run.status
        record = run.record
        is_by_hand = AUTOMATIC not in record.dagster_run.tags
        if status == _Status.SUCCESS and (key in run.keys or is_by_hand):
            break
        if key not in run.keys:
            continue
        if run.began < changed or _built_since(run, related, plan.pipeline.store):
            break
        if status in (_Status.CANCELED, _Status.CANCELING):
            return "was in a run that was cancelled; change something, or materialize it by hand"
        failures += not is_by_hand
    if failures >= settings.max_attempts:
        return f"has failed {failures} times; fix the cause, or materialize it by hand"
    return None


def _built_since(run: _Run, keys: set[str], store: Store) -> bool:
    """Whether one of the run's assets among these has been published after it: `build` may keep no run history."""
    ended = run.record.end_time or run.record.update_timestamp.timestamp()
    versions = (store.current(key) for key in keys & run.keys)
    return any(version and published_ns(version) / 1e9 > ended for version in versions)


def _recent_runs(assets: Assets, job: str, instance: dg.DagsterInstance) -> list[_Run]:
    """Those that cover any of our assets, newest first."""
    ours = {assets.key(key): key for key in assets.pipeline.graph}
    runs = []
    # Our job's runs are also asked for by name, or another team's many runs would push them out of sight.
    records = {
        record.storage_id: record
        for filters in (None, dg.RunsFilter(job_name=job))
        for record in instance.get_run_records(filters, limit=_HISTORY)
    }
    for _, record in sorted(records.items(), reverse=True):
        run = record.dagster_run
        whole = ours if run.job_name in (job, "__ASSET_JOB") else ()
        keys = {ours[key] for key in run.asset_selection or whole if key in ours}
        if keys:
            runs.append(_Run(record, keys))
    return runs


def _in_flight(run: _Run, instance: dg.DagsterInstance, store: Store) -> bool:
    """A killed run stays "started" for ever, so one that has long been silent and holds no lock does not count."""
    dagster_run = run.record.dagster_run
    if dagster_run.is_finished:
        return False
    last = instance.get_records_for_run(dagster_run.run_id, limit=1, ascending=False).records
    heard = last[0].timestamp if last else run.began
    if dagster_run.status == _Status.QUEUED or time.time() - heard < _SILENT_SECONDS:
        return True
    for key in run.keys:
        with store.try_lock(key) as free:
            if not free:
                return True
    return False


def schedule_and_sensor(assets: Assets, job: dg.JobDefinition) -> tuple[dg.ScheduleDefinition, dg.SensorDefinition]:
    settings = assets.pipeline.project.general.schedule

    @dg.schedule(
        name=f"{job.name}_schedule",
        job=job,
        cron_schedule=settings.cron,
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING if settings.enabled else dg.DefaultScheduleStatus.STOPPED,
        description="Builds whatever is out of date, at set times.",
    )
    def schedule(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return decide(assets, job.name, "schedule", context.instance, context.log.error)

    @dg.sensor(
        name=f"{job.name}_sensor",
        job=job,
        minimum_interval_seconds=settings.sensor_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING if settings.sensor else dg.DefaultSensorStatus.STOPPED,
        description="Builds whatever is out of date, soon after its files change.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return decide(assets, job.name, "sensor", context.instance, context.log.error)

    return schedule, sensor
