"""The one planner behind `sae-pipeline plan`, the schedule and the sensor. It writes nothing."""

from dataclasses import dataclass, field

from sae_pipeline.config.project import Project
from sae_pipeline.config.sources import raw_source
from sae_pipeline.errors import DataError, PipelineError
from sae_pipeline.planning.freshness import outside_inputs, wanted_manifest, why_stale
from sae_pipeline.planning.graph import Node, build_graph
from sae_pipeline.planning.identities import Identities
from sae_pipeline.planning.scan import Scan
from sae_pipeline.store.artifact import allow_open_files
from sae_pipeline.store.store import Store


@dataclass
class Plan:
    graph: dict[str, Node]
    scans: dict[str, Scan]
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each out-of-date asset would be built, parents first."""
    causes: dict[str, str] = field(default_factory=dict)
    """For each asset whose content may change, the asset where that starts. A repair changes nothing downstream."""
    errors: dict[str, str] = field(default_factory=dict)
    """Assets that cannot be built as things stand, such as those whose folder has vanished."""
    newest_ns: dict[str, int] = field(default_factory=dict)
    """The last change to the project file, or to the outside files of each asset and its ancestors."""


def make_plan(project: Project) -> Plan:
    store = Store(project.store_path)
    identities = Identities(project, store)
    plan = Plan(build_graph(project), identities.scans)
    edited_ns = project.file.stat().st_ctime_ns if project.file.exists() else 0
    for key, node in plan.graph.items():
        identities.changes_ns = [edited_ns]
        try:
            outside_inputs(node, identities)
            if node.stage == "files" and not plan.scans[key].files:
                source = raw_source(project, node.name)
                raise DataError(  # such as a mount point with nothing mounted
                    f"{source.where}: {source.roots[min(source.roots)]} holds no {source.wanted} files. "
                    "Add some, or correct the path. What was built before is untouched."
                )
            if reason := _reason(node, plan, identities):
                plan.reasons[key] = reason
        except PipelineError as error:
            plan.errors[key] = str(error)
        plan.newest_ns[key] = max([*identities.changes_ns, *(plan.newest_ns[parent] for parent in node.parents)])
    return plan


def _reason(node: Node, plan: Plan, identities: Identities) -> str | None:
    store = identities.store
    current = store.current(node.key)
    cause = next((plan.causes[parent] for parent in node.parents if parent in plan.causes), None)
    if current is None or cause:
        plan.causes[node.key] = cause or node.key
        if current is None:
            return "not built yet"
        own = "" if current.manifest.config == node.settings else ", and its own settings changed"
        return f"downstream of {cause}{own}"
    if any(parent in plan.errors for parent in node.parents):
        return None
    allow_open_files(len(node.parents))
    wanted = wanted_manifest(node, {key: store.require(key) for key in node.parents}, identities)
    if wanted.fingerprint != current.manifest.fingerprint:
        plan.causes[node.key] = node.key
    return why_stale(identities.project, store, wanted, current)
