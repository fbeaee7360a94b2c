"""A new kind of asset is one class for the stage, one for its nodes, and one line in the table."""

import pytest

from sae_pipeline import build, load_definitions, stages
from sae_pipeline.engine.pipeline.checks import Check
from sae_pipeline.engine.pipeline.maintenance import collect_garbage, verify
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.pipeline.stage import Estimate, Node, Stage
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import PipelineError
from sae_pipeline_tests.orchestration.projects import flip_a_byte, with_arrays


class Tallies(Stage):
    name, order, icon = "tallies", 8, "text"

    def nodes(self, project):
        return [Tally(self, name, {}, [f"saes/{name}"]) for name in project.saes]


class Tally(Node):
    description = "How many latents may fire."
    facts = ("k",)

    def build(self, build):
        draft, k = build.draft(self.key), build.parent(self.parents[0]).manifest.config["k"]
        if k == 13:
            build.parent("files/a")
        (draft.folder / "k.txt").write_text(str(k))
        draft.manifest.details["k"] = k

    def checks(self):
        return [Check("even", "k is even.", lambda made: (made.details["k"] % 2 == 0, "k is odd"), "block")]

    def estimate(self, asked):
        return Estimate(size=1)


@pytest.fixture
def toy(bench, monkeypatch):
    monkeypatch.setattr(stages, "STAGES", [*stages.STAGES, Tallies()])
    return with_arrays(bench)


def test_it_is_planned_built_checked_verified_and_collected(toy):
    plan = make_plan(toy.pipeline())
    assert (plan.reasons["tallies/s"], plan.estimates()["tallies/s"].size) == ("not built yet", 1)

    definitions = load_definitions(toy.file)
    (spec,) = (spec for spec in definitions.resolve_all_asset_specs() if spec.key.path == ["tallies", "s"])
    assert (spec.group_name, [dep.asset_key.path for dep in spec.deps]) == ("8_tallies", [["saes", "s"]])
    result = definitions.resolve_job_def("sae_pipeline").execute_in_process()
    (made,) = (
        event.materialization for event in result.get_asset_materialization_events() if event.asset_key == spec.key
    )
    assert made.metadata["k"].value == 4
    assert [check.passed for check in result.get_asset_check_evaluations() if check.check_name == "even"] == [True]
    assert make_plan(toy.pipeline()).reasons == {}

    toy.settings["saes"]["s"]["k"] = 3
    assert make_plan(toy.pipeline()).reasons["tallies/s"] == "downstream of saes/s"
    with pytest.raises(PipelineError, match="tallies/s: k is odd"):
        build(toy.file, "*tallies/s")
    assert make_plan(toy.pipeline()).failing == {"tallies/s": "k is odd."}

    versions = toy.store / ".versions/tallies/s"
    collect_garbage(toy.pipeline())
    assert [path.read_text() for path in versions.glob("*/k.txt")] == ["3"]
    flip_a_byte(toy.store / "tallies/s/k.txt")
    assert list(verify(toy.pipeline(), Runtime())) == ["tallies/s: k.txt has changed bytes"]
    del toy.settings["saes"]
    collect_garbage(toy.pipeline())
    assert not versions.exists()


def test_it_cannot_read_a_parent_that_it_did_not_declare(toy):
    toy.settings["saes"]["s"]["k"] = 13
    toy.build("saes")
    with pytest.raises(KeyError, match="tallies/s reads files/a, which is not among its parents"):
        toy.materialize("tallies/s")
