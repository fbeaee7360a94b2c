"""Many SAEs on one run of a model, on one rank.

The ranks compute a round together. Then each SAE takes all the steps that its rows allow, and asks for the next. What
an SAE gets follows from its own place in the stream, so the others change only how often a round is computed.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from sae_pipeline.activations.batches.blend import Blend
from sae_pipeline.activations.harvest.collect import Share
from sae_pipeline.activations.harvest.streaming import Rounds
from sae_pipeline.activations.storage.rows import check_finite
from sae_pipeline.datasets.whole_documents import units_for
from sae_pipeline.dictionary.ranks import ALONE, Ranks
from sae_pipeline.dictionary.training.interrupts import HeldInterrupts
from sae_pipeline.dictionary.training.job import ERROR, Pass
from sae_pipeline.dictionary.training.loop import STOPPED, Run
from sae_pipeline.dictionary.training.pass_progress import PassProgress
from sae_pipeline.engine.hardware import on_device
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.errors import DataError, DivergedError, PipelineError, StoreError, TrainingError, first_line
from sae_pipeline.models.adapter import ModelAdapter
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.loading import load_adapter
from sae_pipeline.models.provenance import Provenance, provenances


class _Round(NamedTuple):
    set: str
    """Its items are in this set's order, also for the paired sites of other sets."""
    span: tuple[int, int]
    blend: Blend
    seen: str
    """The digest of the units that are old. SAEs with the same past share their rounds."""


class _Request(NamedTuple):
    visit: int
    """The lowest is served first, so that an SAE that resumes further back catches up with the others."""
    round: _Round
    sites: tuple[str, ...]
    needed: int | None
    units: str


def run_pass(shared: Pass, devices: list[str], runtime: Runtime, ranks: Ranks = ALONE) -> None:
    """`devices` are this rank's: one, or several under a `device_map`. A job that fails has its error in its folder."""
    with on_device(devices[0]), HeldInterrupts() as interrupts:
        _SharedPass(shared, devices, runtime, ranks, interrupts).run()


class _SharedPass:
    def __init__(
        self, shared: Pass, devices: list[str], runtime: Runtime, ranks: Ranks, interrupts: HeldInterrupts
    ) -> None:
        self._shared = shared
        self._devices = devices
        self._runtime = runtime
        self._ranks = ranks
        self._interrupts = interrupts
        self._sites = {name: each for job in shared.jobs.values() for name, each in provenances(job.metadata).items()}
        self._runs: dict[str, Run] = {}
        self._rounds: dict[tuple[str, int | None], Rounds] = {}
        updates = [job.update for job in shared.jobs.values() if job.update]
        self._seen = {seen.digest: seen.path for update in updates for seen in update.seen.values()}
        self._models: dict[tuple[str, str], ModelAdapter] = {}

    def run(self) -> None:
        try:
            self._train()
        except BaseException:  # the model's fault, a stop or a notebook's interrupt: no SAE's work is lost to it
            for key in list(self._runs):
                with self._alone(key):
                    self._runs[key].save_on_the_way_out()
            raise
        finally:
            for run in self._runs.values():
                run.close()

    def _train(self) -> None:
        for key in self._shared.shares[self._ranks.number]:
            with self._alone(key):
                job = self._shared.jobs[key]
                if job.is_split or not self._interrupts.pending:
                    self._runs[key] = Run(job, self._devices[0], self._runtime.about(key), self._ranks_of(key), key)
        self._progress = PassProgress(self._runtime.log, self._runs)
        while True:
            self._stop_if_asked()
            requests = sorted(each for own in self._ranks.gather_objects(self._requests()) for each in own)
            if not requests:
                return
            self._deliver(requests[0].round, self._compute([r for r in requests if r.round == requests[0].round]))
            for key in list(self._runs):
                self._advance(key)

    def _ranks_of(self, key: str) -> Ranks:
        return self._ranks if self._shared.jobs[key].is_split else ALONE

    def _stop_if_asked(self) -> None:
        if any(self._ranks.gather_objects(self._interrupts.pending)):
            for key in list(self._runs):
                with self._alone(key):
                    self._runs[key].save_on_the_way_out(is_agreed=True)
            self._ranks.wait_for_all()
            self._interrupts.release()
            raise TrainingError(STOPPED)

    def _requests(self) -> set[_Request]:
        return {self._request(run, source) for run in self._runs.values() for source in run.lacking()}

    def _request(self, run: Run, source: str) -> _Request:
        rows = run.mixture.streamed[source]
        sites = tuple(run.job.config.paired(source))
        seen = run.job.update.seen[source].digest if run.job.update and source in run.job.update.seen else ""
        wanted = _Round(source.partition("/")[0], rows.stream.span(rows.next_visit), rows.blend, seen)
        return _Request(rows.next_visit, wanted, sites, rows.stream.needed, rows.stream.units)

    def _compute(self, requests: list[_Request]) -> dict[str, Tensor]:
        leader, span, blend, seen = requests[0].round
        needed = requests[0].needed
        ranks = self._ranks
        if any(request.units != self._rounds_of(leader, needed).digest for request in requests):
            raise StoreError(f"The dataset has changed since shards/{leader} was built. Materialize '*'.")
        by_model: dict[tuple[str, str], dict[str, Provenance]] = {}
        for name in sorted({name for request in requests for name in request.sites}):
            by_model.setdefault((name.partition("/")[0], self._sites[name].precision), {})[name] = self._sites[name]

        def is_mine(batch: int) -> bool:
            return batch % ranks.count == ranks.number and not self._interrupts.pending

        def agreed(names: list[str]) -> list[str]:
            return sorted({name for own in ranks.gather_objects(names) for name in own})

        loaded = self._rounds_of(leader, needed).load(span, blend, self._seen.get(seen))
        found = dict[str, Tensor]()
        for (name, precision), sites in by_model.items():
            model = self._model(name, precision)
            self._progress.begin_turn()
            share = Share(is_mine, agreed, partial(self._count_items, name))
            found |= self._rounds_of(name, needed).compute(model, sites, loaded, self._runtime.log, share)
        self._stop_if_asked()
        return {site: ranks.sum(rows.to(self._devices[0])) for site, rows in found.items()}

    def _count_items(self, set_name: str, own: int) -> None:
        self._progress.computed(set_name, own * self._ranks.count)

    def _rounds_of(self, name: str, needed: int | None) -> Rounds:
        if (name, needed) not in self._rounds:
            streamed = self._shared.sets[name]
            batcher = InputBatcher(streamed.spec, units_for(streamed.spec.config, Artifact(streamed.dataset)))
            self._rounds[name, needed] = Rounds(batcher, needed)
        return self._rounds[name, needed]

    def _model(self, name: str, precision: str) -> ModelAdapter:
        if (name, precision) not in self._models:
            spec = replace(self._shared.sets[name].spec, leased=tuple(self._devices))
            self._runtime.log.info(f"Loading {spec.config.model} in {precision} on {self._devices[0]}")
            self._models[name, precision] = load_adapter(spec, self._devices[0], precision)
        return self._models[name, precision]

    def _deliver(self, computed: _Round, found: dict[str, Tensor]) -> None:
        checked: set[str] = set()
        for key, run in list(self._runs.items()):
            with self._alone(key):
                for source in run.lacking():
                    request = self._request(run, source)
                    if request.round == computed and found.keys() >= set(request.sites):
                        for site in (site for site in request.sites if site not in checked):
                            check_finite(found[site], f"activations.{site.replace('/', '.sites.')}")
                            checked.add(site)
                        run.mixture.streamed[source].receive(*(found[site] for site in request.sites))

    def _advance(self, key: str) -> None:
        run = self._runs[key]
        self._progress.begin_turn()
        with self._alone(key):
            while not run.lacking() and not self._ranks_of(key).any_asks(self._interrupts.pending, run.steps_done):
                if not run.step():
                    self._runs.pop(key).close()
                    break
                self._progress.stepped(key)
            for source in run.lacking():
                run.mixture.streamed[source].let_go()

    @contextmanager
    def _alone(self, key: str) -> Iterator[None]:
        """A fault within ends only that SAE."""
        try:
            yield
        except OSError:  # the disk is everyone's
            raise
        except Exception as error:
            if self._shared.jobs[key].is_split and not isinstance(error, DivergedError | DataError):
                raise  # the other parts have not met it, and would wait for this one
            is_ours = isinstance(error, PipelineError)
            if is_ours:
                said = str(error)
            else:
                said = f"{type(error).__name__}: {first_line(error)}."
            self._runtime.log.error(
                f"{key} failed, and the others go on: {said if is_ours else traceback.format_exc()}"
            )
            durable.write_json(self._shared.jobs[key].folder / ERROR, said)
            if key in self._runs:
                self._runs.pop(key).close()
