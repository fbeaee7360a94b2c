"""What a release offered is still offered. Add a release's new lines to `surface.txt`, and never remove one:

python -m sae_pipeline_tests.releases.test_surface
"""

import inspect
import tempfile
from pathlib import Path

import typer

import sae_pipeline
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.analysis.circuits.graph import Node
from sae_pipeline.analysis.features.reader import Example, Feature, Features
from sae_pipeline.analysis.inference.attached import Attached
from sae_pipeline.cli import app
from sae_pipeline.config import activations, circuits, cluster, datasets, imported_sets, labels, project, saes, studies
from sae_pipeline.config.fields import Section
from sae_pipeline.datasets.loaders.images import ImageBatch
from sae_pipeline.datasets.loaders.mixed import MixedBatch
from sae_pipeline.datasets.reader import DatasetSplit
from sae_pipeline.engine.store.origins import Origin
from sae_pipeline.web.circuit import Circuit

_RETURNED = (
    Activations,
    Circuit,
    Node,
    Attached,
    DatasetSplit,
    Example,
    Feature,
    Features,
    ImageBatch,
    MixedBatch,
    Origin,
    Stats,
)
"""Classes that users never name, and get from what they call."""
_EVERY_KIND = """
datasets:
  d: {kind: text, path: d, tokenizer: t}
activations:
  lm: {dataset: d, model: m, sites: {x: h}}
  direct: {dataset: d, model: m, sites: {x: h}, keep_shards: false}
  streamed: {dataset: d, model: m, sites: {x: h.*, y: h.*.mlp}, layers: 0-1, cache: false}
  tars: {shards: run, sites: {x: h}}
  array: {arrays: {x: a.npy}}
saes:
  one: {data: lm/x, max_fvu: 1, max_dead_fraction: 1, min_ce_recovered: 0}
  each: {data: streamed/x, sweep: {k: [8]}}
  swept: {data: array/x, sweep: {k: [8], lr: [3e-4]}}
  mlps: {data: streamed/x, target: streamed/y}
  diff: {crosscode: [lm/x, direct/x]}
  theirs: {data: lm/x, checkpoint: folder}
circuits:
  why: {transcoders: mlps, prompt: a}
studies:
  asked: {sae: one, by: folder}
"""


def _arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "by keyword" if argument.kind == argument.KEYWORD_ONLY else f"at {place}"
        default = "" if argument.default is argument.empty else f", default {argument.default!r}"
        yield f"python {name}: {argument.name} {where}{default}"


def _members(kind):
    """Methods and properties of our own, with the methods' arguments."""
    ours = (base for base in kind.__mro__ if base.__module__.startswith("sae_pipeline."))
    for name, member in {name: member for base in reversed(list(ours)) for name, member in vars(base).items()}.items():
        if not name.startswith("_") or name in ("__len__", "__iter__", "__getitem__"):
            yield f"member {kind.__name__}.{name}"
            if inspect.isfunction(member):
                yield from _arguments(f"{kind.__name__}.{name}", member)


def _assets():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sae.yaml").write_text(_EVERY_KIND)
        definitions = sae_pipeline.load_definitions(folder)
    for asset in definitions.assets:
        yield from (f"asset {key.to_user_string()}" for key in sorted(asset.keys))
        yield from (f"check {key.asset_key.to_user_string()}: {key.name}" for key in sorted(asset.check_keys))
    for each in (*definitions.jobs, *definitions.schedules, *definitions.sensors):
        yield f"dagster {each.name}"
    yield from (
        f"resource {name}: {key}" for name, each in definitions.resources.items() for key in type(each).model_fields
    )


def surface():
    yield from _assets()
    exported = [getattr(sae_pipeline, name) for name in sae_pipeline.__all__]
    for kind in (*filter(inspect.isclass, exported), *_RETURNED):
        yield from _members(kind)
    for name in sae_pipeline.__all__:
        yield f"python {name}"
        if name != "PipelineError":
            yield from _arguments(name, getattr(sae_pipeline, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name}: {flag}" for argument in command.params for flag in argument.opts)
    yield from (f"command: {flag}" for argument in typer.main.get_command(app).params for flag in argument.opts)
    for module in (activations, cluster, imported_sets, datasets, labels, project, saes, studies, circuits):
        for name, section in vars(module).items():
            if inspect.isclass(section) and issubclass(section, Section) and section.__module__ == module.__name__:
                yield from (f"key {name}: {key}" for key in section.model_fields)


def test_no_released_name_argument_flag_key_or_asset_is_gone():
    released = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert len(released) > 100
    offered = set(surface())
    offered |= {line.partition(", default ")[0] for line in offered}  # an argument may gain a default
    assert released - offered == set()


if __name__ == "__main__":
    print(*surface(), sep="\n")
