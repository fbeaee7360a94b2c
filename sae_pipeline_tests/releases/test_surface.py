"""What a release offered is still offered. Add a release's new lines to `surface.txt`, and never remove one:

python -m sae_pipeline_tests.releases.test_surface
"""

import inspect
from pathlib import Path

import typer

import sae_pipeline
from sae_pipeline.cli import app
from sae_pipeline.config import activations, datasets, project, saes
from sae_pipeline.config.fields import Section


def _arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "by keyword" if argument.kind == argument.KEYWORD_ONLY else f"at {place}"
        default = "" if argument.default is argument.empty else f", default {argument.default!r}"
        yield f"python {name}: {argument.name} {where}{default}"


def surface():
    for name in sae_pipeline.__all__:
        yield f"python {name}"
        if name != "PipelineError":
            yield from _arguments(name, getattr(sae_pipeline, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name}: {flag}" for argument in command.params for flag in argument.opts)
    for module in (activations, datasets, project, saes):
        for name, section in vars(module).items():
            if inspect.isclass(section) and issubclass(section, Section) and section.__module__ == module.__name__:
                yield from (f"key {name}: {key}" for key in section.model_fields if key not in _inherited(section))


def _inherited(section):
    return section.__base__.model_fields


def test_no_released_name_argument_flag_or_key_is_gone():
    released = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert len(released) > 100
    assert released - set(surface()) == set()


if __name__ == "__main__":
    print(*surface(), sep="\n")
