"""Writing the site's files. Data goes into scripts, because a page opened from disk may not fetch JSON."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader("sae_pipeline.reports", "site"), autoescape=True, undefined=StrictUndefined
)


def write_data(folder: Path, name: str, value: Any) -> None:
    path = folder / "data" / f"{name}.js"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"receive({json.dumps(name)},{json.dumps(value, separators=(',', ':'))});\n")


def write_page(folder: Path, template: str, static: list[str], **values: Any) -> None:
    (folder / "index.html").write_text(_TEMPLATES.get_template(template).render(**values), encoding="utf-8")
    for name in static:
        (folder / name).write_bytes(resources.files("sae_pipeline.reports").joinpath("site", name).read_bytes())
