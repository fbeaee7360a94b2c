"""The one planner behind `sae-pipeline plan`, the schedule and the sensor. It writes nothing."""

import functools
from collections.abc import Container
from dataclasses import dataclass, field, replace

from sae_pipeline.engine import migration
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.checks import blockage
from sae_pipeline.engine.pipeline.devices import candidates
from sae_pipeline.engine.pipeline.freshness import NOT_BUILT, RETRY, wanted_manifest, why_stale
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.ownership import check_not_shared, occupied_paths
from sae_pipeline.engine.pipeline.stage import Estimate, Estimating, Node
from sae_pipeline.engine.store.manifest import FORMAT
from sae_pipeline.errors import PipelineError

LOST_LINK = "its link is lost, and will be restored"


@dataclass
class Plan:
    pipeline: Pipeline
    identities: Identities
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each out-of-date asset would be built, parents first."""
    causes: dict[str, str] = field(default_factory=dict)
    """For each asset whose content may change, the asset where that starts. A repair changes nothing downstream."""
    errors: dict[str, str] = field(default_factory=dict)
    """Assets that cannot be built as things stand, such as those whose folder has vanished."""
    failing: dict[str, str] = field(default_factory=dict)
    """Assets that are built and fail a blocking check, so that their children will not be."""
    notices: list[str] = field(default_factory=list)
    newest_ns: dict[str, int] = field(default_factory=dict)
    """The last change to the project file, or to the outside files of each asset and its ancestors."""

    def estimates(self, device: str = "cpu", *, measure: bool = False) -> dict[str, Estimate]:
        """Whatever turns out to be impossible goes into `errors`."""
        found: dict[str, Estimate] = {}
        chosen = functools.cache(lambda: next(iter(candidates(device))))
        asked = Estimating(self.identities, found, self.reasons, chosen, measure, {})
        for key, node in self.pipeline.graph.items():
            found[key] = Estimate()
            if self.reasons.get(key, LOST_LINK) == LOST_LINK and (current := self.pipeline.store.current(key)):
                found[key] = node.describe(current.manifest)
            elif key not in self.errors:
                try:
                    found[key] = node.estimate(asked)
                except PipelineError as error:
                    self.errors[key] = str(error)
        return found


def make_plan(pipeline: Pipeline, *, no_retry: Container[str] = ()) -> Plan:
    """`no_retry` has assets that count as up to date although some of their files could not be read."""
    project = pipeline.project
    identities = Identities(project.root, pipeline.store, read_only=True)
    plan = Plan(pipeline, identities)
    edited_ns = project.file.stat().st_ctime_ns if project.file.exists() else 0
    plan.errors = occupied_paths(pipeline)
    for key, node in pipeline.graph.items():
        identities.changes_ns = [edited_ns]
        try:
            node.outside_inputs(identities)
            plan.notices += node.notices(identities)
            reason = _reason(node, plan, retry=key not in no_retry)
            if reason:
                plan.reasons[key] = reason
        except PipelineError as error:
            plan.errors[key] = str(error)
        plan.newest_ns[key] = max([*identities.changes_ns, *(plan.newest_ns[parent] for parent in node.parents)])
    try:
        check_not_shared(pipeline)
    except PipelineError as error:
        plan.errors = dict.fromkeys(pipeline.graph, str(error))
    return plan


def _reason(node: Node, plan: Plan, *, retry: bool) -> str | None:
    store = plan.pipeline.store
    current = store.current(node.key)
    cause = next((plan.causes[parent] for parent in node.fingerprinted if parent in plan.causes), None)
    if current is None or cause:
        plan.causes[node.key] = cause or node.key
        if current is None:
            return NOT_BUILT
        stored = migration.restated(current.manifest, replace(current.manifest, config=node.settings), store)
        own = "" if stored.config == node.settings else ", and its own settings changed"
        return f"downstream of {cause}{own}"
    if any(parent in plan.errors for parent in node.fingerprinted):
        return None
    wanted = wanted_manifest(node, {key: store.require(key).manifest for key in node.fingerprinted}, plan.identities)
    reason = why_stale(plan.pipeline, wanted, current)
    if reason == RETRY and not retry:
        reason = None
    elif reason and (wanted.fingerprint != current.manifest.fingerprint or current.manifest.format < FORMAT):
        plan.causes[node.key] = node.key
    if reason is None and store.forced_note(node.key).exists():
        plan.notices.append(
            f"A forced build of {node.key} is unfinished. `sae-pipeline build --force --select {node.key}` resumes it."
        )
    if reason is None and (failure := blockage(node.checks(), current.manifest)):
        plan.failing[node.key] = failure
    return reason or (None if store.is_linked(node.key) or store.read_only else LOST_LINK)
