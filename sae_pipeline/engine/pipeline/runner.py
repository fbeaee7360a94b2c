"""Bringing the assets of one step up to date."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.checks import blockage
from sae_pipeline.engine.pipeline.freshness import (
    NOT_BUILT,
    EditedAssets,
    check_parents_agree,
    wanted_manifest,
    why_stale,
)
from sae_pipeline.engine.pipeline.graph import Pipeline
from sae_pipeline.engine.pipeline.ownership import OtherProjects, check_not_shared, check_paths
from sae_pipeline.engine.pipeline.pruning import drop_earlier_versions
from sae_pipeline.engine.pipeline.stage import Node, Stage
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact, allow_open_files
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.engine.torch_state import torch_defaults
from sae_pipeline.errors import CheckError, PipelineError, StoreError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


@dataclass
class Outcome:
    artifact: Artifact
    reason: str | None
    """Why it was built, or None if it was up to date."""


class SomeFailed(PipelineError):
    """The step's other assets are published."""

    def __init__(self, errors: dict[str, PipelineError], outcomes: dict[str, Outcome]) -> None:
        others = f"\nThe step's other assets ({len(outcomes)}) are built." if outcomes else ""
        super().__init__("\n".join(map(str, errors.values())) + others)
        self.failed = list(errors)
        self.outcomes = outcomes


def materialize(pipeline: Pipeline, key: str, runtime: Runtime) -> Outcome:
    return run_step(pipeline, [key], runtime)[key]


def run_step(pipeline: Pipeline, keys: Sequence[str], runtime: Runtime) -> dict[str, Outcome]:
    """The keys belong to one step. Its assets that they depend on, or that depend on them, are built with them."""
    with _ready_store(pipeline, keys[0]):
        for parent in (parent for key in keys for parent in pipeline.graph[key].brings):
            outcome = materialize(pipeline, parent, replace(runtime, force=False))
            for warning in outcome.artifact.manifest.warnings[:20] if outcome.reason else ():
                runtime.log.warning(f"{parent}: {warning}")
            outcome.artifact.close()
        with ExitStack() as stack:
            return _Step(pipeline, keys, runtime, stack).run()


def run_part(pipeline: Pipeline, keys: Sequence[str], part: int, runtime: Runtime, *, is_helping: bool = False) -> None:
    """Does one part of a step's work, for `run_step` to put together.

    A machine that is helping a build is forced if that build is, and does nothing once that has finished.
    """
    with _ready_store(pipeline, keys[0]), ExitStack() as stack:
        lead = pipeline.graph[keys[0]].step
        for key in sorted(node.key for node in _inseparable(pipeline.steps[lead], keys)):
            stack.enter_context(pipeline.store.part_lock(key, part, runtime.log))
        if is_helping:
            runtime = replace(runtime, force=pipeline.store.forced_note(lead).exists())
        _Step(pipeline, keys, runtime, stack, part).run_part()


@contextmanager
def _ready_store(pipeline: Pipeline, key: str) -> Iterator[None]:
    """It also explains a fault of the disk within."""
    try:
        check_paths(pipeline)
        check_not_shared(pipeline)
        pipeline.store.mark(pipeline.project.file)
        yield
    except PipelineError:
        raise
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        raise StoreError(
            f"{key}: {os.strerror(error.errno)}: {error.filename or pipeline.store.root}. Free some space "
            "(`sae-pipeline gc`) or fix the access, then run again. The last good version and all finished work "
            "are kept."
        ) from error


class _Step:
    """The `Build` that a node is given."""

    def __init__(
        self, pipeline: Pipeline, keys: Sequence[str], runtime: Runtime, stack: ExitStack, part: int | None = None
    ) -> None:
        self.part = part
        self._pipeline = pipeline
        self._store = pipeline.store
        self._stack = stack
        self.project = pipeline.project
        self._lead = pipeline.graph[pipeline.graph[keys[0]].step]
        self._nodes = {node.key: node for node in _inseparable(pipeline.steps[self._lead.key], keys)}
        self._forced = pipeline.descendants(keys) if runtime.force else set()
        self._unconfirmed_lease = runtime.lease
        self.runtime = replace(runtime, lease=self._lease)
        self.identities = Identities(
            pipeline.project.root,
            self._store,
            read_only=self._store.read_only,
            log=runtime.log,
            rehash=runtime.force and not self._lead.parents,
            most_read=None,
        )
        self._edited = EditedAssets(pipeline, replace(self.identities, rehash=False, scans={}, _answers=[]))
        self._parents: dict[str, Artifact] = {}
        self._drafts: dict[str, Draft] = {}
        self._wanted: dict[str, Manifest] = {}
        self._reasons: dict[str, str | None] = {}
        self._published: set[str] = set()
        self._errors: dict[str, PipelineError] = {}
        self.stale: list[Node] = []

    def run(self) -> dict[str, Outcome]:
        allow_open_files(2 * sum(len(node.parents) + 2 for node in self._nodes.values()))
        for key in sorted(self._nodes):
            self._stack.enter_context(self._store.lock(key, self.runtime.log))
            if self._store.restore_link(key):
                self.runtime.log.info(f"Restored the link {self._store.path(key)} from its newest version")
        stale = self._judge_all()
        if stale:
            self._build(stale)
            for key in self._nodes:
                if key not in self._errors and key not in self._published and self._reasons[key]:
                    self.publish(key)
        sound = [key for key in self._nodes if key not in self._errors]
        outcomes = {key: Outcome(self._store.require(key), self._reasons[key]) for key in sound}
        if self._errors:
            raise SomeFailed(self._errors, outcomes) if len(self._nodes) > 1 else next(iter(self._errors.values()))
        return outcomes

    def run_part(self) -> None:
        stale = self._judge_all()
        for error in self._errors.values():
            raise error
        if stale:
            self._build(stale)

    def _judge_all(self) -> dict[str, str]:
        """Returns the reason to build each asset that is out of date."""
        are_apart = all(self._nodes.keys().isdisjoint(node.parents) for node in self._nodes.values())
        for node in self._nodes.values():
            with self.alone(node.key) if are_apart else nullcontext():
                self._check_parents(node)
                if not any(map(self._reasons.get, node.parents)):  # or else it is judged when its draft is opened
                    self._judge(node)
        return {key: reason for key, reason in self._reasons.items() if reason}

    @contextmanager
    def alone(self, key: str) -> Iterator[None]:
        try:
            yield
        except PipelineError as error:
            self._errors[key] = error

    def parent(self, key: str) -> Artifact:
        if key not in self._parents:
            if not any(key in node.parents for node in self._nodes.values()):
                raise KeyError(f"{self._lead.key} reads {key}, which is not among its parents")
            self._parents[key] = self._store.require(key)
            self._stack.callback(self._parents[key].close)
        return self._parents[key]

    def draft(self, key: str) -> Draft:
        if key not in self._drafts:
            if key not in self._wanted:
                self._judge(self._nodes[key])
            segment_bytes = self._pipeline.project.segment_bytes
            draft = Draft(
                self._store, self._wanted[key], force=key in self._forced, segment_bytes=segment_bytes, part=self.part
            )
            self._drafts[key] = self._stack.enter_context(draft)
        elif not self._drafts.keys().isdisjoint(self._nodes[key].fingerprinted):  # its parent has started over
            self._judge(self._nodes[key])
            self._drafts[key].manifest = self._wanted[key]
        return self._drafts[key]

    def former_keys(self, stage: Stage) -> list[str]:
        left = [key for key in self._store.keys(stage.name, stage.key_parts) if key not in self._pipeline.graph]
        if left:
            others = OtherProjects.of(self._pipeline, with_unbuilt=True)
        else:
            others = OtherProjects()
        return [key for key in left if not others.user_of(key)]

    def _parent_manifests(self, node: Node) -> dict[str, Manifest]:
        return {
            key: self._drafts[key].manifest if key in self._drafts else self.parent(key).manifest
            for key in node.fingerprinted
        }

    def _check_parents(self, node: Node) -> None:
        for key in (key for key in node.fingerprinted if key not in self._nodes):
            parent = self._pipeline.graph[key]
            manifest = self.parent(key).manifest
            behind = self._edited.first_up_to(key)
            if behind:
                raise StoreError(
                    f"{node.key} is not built, since {behind[0]} is older than the project file: {behind[1]}. "
                    f"Materialize it with all that is upstream: '*{node.key}'."
                )
            failure = blockage(parent.checks(), manifest)
            if failure:
                raise CheckError(f"{parent.where}: {failure} Until then {node.key} is not built.")

    def _judge(self, node: Node) -> None:
        wanted = self._wanted[node.key] = wanted_manifest(node, self._parent_manifests(node), self.identities)
        wanted.code_version = self._pipeline.code_versions[node.key]
        is_forced = node.key in self._forced
        current = self._store.current(node.key)
        reason = "forced" if is_forced else why_stale(self._pipeline, wanted, current)
        if current and not reason:
            self._store.note_up_to_date(current, wanted.code_version)
        self._reasons[node.key] = "first build" if reason == NOT_BUILT else reason
        for notice in () if reason else node.notices(self.identities):  # a build puts them in its manifest
            self.runtime.log.warning(notice)

    def _build(self, stale: dict[str, str]) -> None:
        for key, reason in stale.items():
            if self._store.read_only:
                raise StoreError(
                    f"{key} must be built ({reason}), and {self._store.root} is read-only. "
                    "Make it writable, or copy it and set `store`."
                )
            check_parents_agree(self._nodes[key], self._pipeline.graph, self._parent_manifests(self._nodes[key]))
            share = "" if self.part is None else f"part {self.part + 1} of {self._lead.parts} of "
            self.runtime.log.info(f"Building {share}{key}: {reason}")
        self.stale = [self._nodes[key] for key in stale]
        with torch_defaults():
            self._lead.build(self)

    def publish(self, key: str) -> None:
        node = self._nodes[key]
        draft = self._drafts[key]
        if draft.previous and not draft.follows_edit and not self._pipeline.known_fault(draft.previous):
            node.check_replacement(draft.previous.manifest, draft.manifest)
        self._published.add(key)
        draft.publish().close()
        drop_earlier_versions(self._pipeline, node, self.runtime.log)

    @contextmanager
    def _lease(self, count: int) -> Iterator[list[str]]:
        """The wait for a device can take hours, and only then are the model and the user's code loaded."""
        with self._unconfirmed_lease(count) as devices:
            self.identities.confirm()
            yield devices


def _inseparable(step: list[Node], keys: Sequence[str]) -> list[Node]:
    """The step's nodes that are linked to the keys by edges within the step."""
    chosen = set(keys)
    for node in reversed(step):
        chosen |= set(node.parents) if node.key in chosen else set()
    chosen &= {node.key for node in step}
    for node in step:
        chosen |= set() if chosen.isdisjoint(node.parents) else {node.key}
    return [node for node in step if node.key in chosen]
