"""The one planner behind `sae-pipeline plan`, the schedule and the sensor. It writes nothing."""

from dataclasses import dataclass, field

from sae_pipeline.config.project import Project
from sae_pipeline.errors import PipelineError
from sae_pipeline.planning.freshness import outside_inputs, wanted_manifest, why_stale
from sae_pipeline.planning.graph import Node, build_graph
from sae_pipeline.planning.identities import Identities
from sae_pipeline.planning.scan import Scan
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.store import Store


@dataclass
class Plan:
    graph: dict[str, Node]
    scans: dict[str, Scan]
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each out-of-date asset would be built, parents first."""
    errors: dict[str, str] = field(default_factory=dict)
    """Assets that cannot be built as things stand, such as those whose folder has vanished."""
    newest_ns: dict[str, int] = field(default_factory=dict)
    """The last change to the files that each asset reads from outside the store."""
    states: dict[str, str] = field(default_factory=dict)
    """Changes when an asset's settings or outside files do, or those of any ancestor, and not when one is built."""


def make_plan(project: Project) -> Plan:
    store = Store(project.store_path)
    identities = Identities(project, store)
    plan = Plan(build_graph(project), identities.scans)
    for key, node in plan.graph.items():
        identities.consulted.clear()
        code = None
        try:
            code = outside_inputs(node, identities).get("architecture")
            if reason := _reason(node, plan, identities):
                plan.reasons[key] = reason
        except PipelineError as error:
            plan.errors[key] = str(error)
        scans = [identities.scans[name] for name in sorted(identities.consulted)]
        plan.newest_ns[key] = max((scan.newest_ns for scan in scans), default=0)
        parents = [plan.states[parent] for parent in node.parents]
        plan.states[key] = fingerprint(node.code_version, code, [scan.stamps for scan in scans], parents)
    return plan


def _reason(node: Node, plan: Plan, identities: Identities) -> str | None:
    store = identities.store
    current = store.current(node.key)
    if current is None:
        return "not built yet"
    if stale := [parent for parent in node.parents if parent in plan.reasons]:
        own = "" if current.manifest.config == node.settings else ", and its own settings changed"
        return f"{stale[0]} will be built{own}"
    parents = {key: store.require(key) for key in node.parents}
    return why_stale(identities.project, store, wanted_manifest(node, parents, identities), current)
