"""Writing the site's files. Data goes into scripts, because a page opened from disk may not fetch JSON."""

import json
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

LINKS = "links.js"
"""It says where the sweep's page is, which depends on where this copy of the report lies."""
_TEMPLATES = Environment(loader=PackageLoader("sae_pipeline.web", "site"), autoescape=True, undefined=StrictUndefined)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


@dataclass(frozen=True)
class Site:
    folder: Path
    stamp: str
    """Every script of data has it, so that a page which stays open during a rebuild does not mix two versions."""

    def write_data(self, name: str, value: Any) -> None:
        path = self.folder / "data" / f"{name}.js"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'receive("{self.stamp}","{name}",{json.dumps(value, separators=(",", ":"))});\n')

    def write_page(self, template: str, static: list[str], **values: Any) -> None:
        page = render(template, stamp=self.stamp, static=static, **values)
        (self.folder / "index.html").write_text(page, encoding="utf-8")
        for name in ("style.css", *static):
            content = resources.files("sae_pipeline.web").joinpath("site", name).read_bytes()
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_bytes(content)


def write_links(folder: Path, sweep: str | None, *, is_inside: bool) -> None:
    (folder / LINKS).write_text(f"const SWEEP = {json.dumps(sweep and {'name': sweep, 'isAround': is_inside})};\n")
