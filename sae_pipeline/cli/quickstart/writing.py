"""Writing the project file, once its plan shows that it can be built."""

import io
from collections.abc import Callable
from pathlib import Path

from ruamel.yaml import YAML

from sae_pipeline.cli.quickstart.inspection import inspection_settings
from sae_pipeline.cli.quickstart.label_model import label_settings
from sae_pipeline.cli.quickstart.request import Request
from sae_pipeline.cli.quickstart.settings import project_settings
from sae_pipeline.config.loading import parse_project
from sae_pipeline.config.paths import without_secrets
from sae_pipeline.engine.pipeline.disk import free_disk
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages import pipeline_of

MOST_CACHED_BYTES = 10**10
"""Cached rows serve many epochs and later SAEs at no cost, so they are worth this much disk."""
_HEADER = "# Written by: sae-pipeline {}\n# It is yours to edit. `sae-pipeline build` builds it.\n"


def write_project(request: Request, folder: Path, device: str, say: Callable[[str], None]) -> Path:
    """A project that the same request wrote stays as it is, with any edits."""
    file = folder.absolute() / "sae.yaml"
    header = _HEADER.format(request.spelled(folder))
    if without_secrets(request.data) != request.data:
        raise ConfigError("DATA holds a password or a signature, which would be stored. Put it in ~/.netrc instead.")
    if file.exists():
        if not file.read_text().startswith(header.partition("\n")[0] + "\n"):
            raise ConfigError(
                f"{file} is another project. Edit it and run `sae-pipeline build -p {file}`, or choose another --out."
            )
        return file
    settings = (inspection_settings if request.checkpoint else project_settings)(request, folder, say)
    if request.llm_labels:
        for sae in settings["saes"].values():
            sae["labels"] = label_settings(settings["datasets"]["data"]["kind"], device)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)  # paths lead out of it
    try:
        plan = make_plan(pipeline_of(parse_project(settings, file)))
        estimates = plan.estimates(device)
        if plan.errors:
            raise ConfigError("\n".join(dict.fromkeys(plan.errors.values())))
    except BaseException:
        if is_new:
            folder.rmdir()
        raise
    size = sum(each.size or 0 for key, each in estimates.items() if key.startswith("memmaps/"))
    caches = size <= min(MOST_CACHED_BYTES, free_disk(plan) // 2) if request.cache is None else request.cache
    caches = caches or bool(request.by or request.checkpoint)  # these two read stored rows
    for harvest in settings["activations"].values():
        harvest |= {"keep_shards": False} if caches else {"cache": False}
    if caches:
        say(f"Caching the activations, which take about {format_bytes(size)}.")
    else:
        say(
            f"Streaming: the model runs during training. Cached, the activations would take about {format_bytes(size)}."
        )
    yaml = YAML()
    text = io.StringIO()
    yaml.width = 10_000
    yaml.dump(settings, text)
    file.write_text(header + text.getvalue())
    say(f"Wrote {file}")
    return file
