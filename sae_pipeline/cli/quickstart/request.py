"""What the command line asked for."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from sae_pipeline.config.paths import is_url
from sae_pipeline.engine.hub.layouts import without_file
from sae_pipeline.engine.hub.urls import is_published


@dataclasses.dataclass(frozen=True)
class Request:
    model: str
    """`explain` may leave it empty, and then chooses one for the data."""
    data: str
    layers: str | None = None
    max_tokens: float | None = None
    max_items: float | None = None
    context: int | None = None
    latents: int | None = None
    k: int | None = None
    cache: bool | None = None
    architecture: str | None = None
    transcoders: bool = False
    cross_layer: bool = False
    """It comes with `transcoders`."""
    tuned: str | None = None
    """The model that `model` is diffed against."""
    precision: str | None = None
    dtype: str | None = None
    llm_labels: bool = False
    text: str | None = None
    label: str | None = None
    pooled: bool = False
    by: str | None = None
    """The column that `explain` studies."""
    checkpoint: str | None = None
    """What `inspect` judges. It may leave `model` empty too."""
    norm_scaling_factor: float | None = None

    @property
    def command(self) -> str:
        if self.by:
            return "explain"
        if self.checkpoint:
            return "inspect"
        return "diff" if self.tuned else "train"

    def spelled(self, folder: Path) -> str:
        """Without `--by`, since one project holds the studies of all columns."""
        if self.by:
            model = f" --model {seen_from(folder, self.model, may_be_a_name=True)}" if self.model else ""
            return f"explain {seen_from(folder, self.data)}{f' --text {self.text}' if self.text else ''}{model}"
        if self.checkpoint:
            return self._spelled_inspect(self.checkpoint, folder)
        flags = dataclasses.asdict(self)
        models = filter(None, (flags.pop("model"), flags.pop("tuned")))
        words = [self.command, *(seen_from(folder, model, may_be_a_name=True) for model in models)]
        words.append(seen_from(folder, flags.pop("data")))
        words += ["--cross-layer" if flags.pop("cross_layer") else "--transcoders"] * flags.pop("transcoders")
        words += ["--llm-labels"] * flags.pop("llm_labels")
        words += ["--pooled"] * flags.pop("pooled")
        words += {True: ["--cache"], False: ["--no-cache"], None: []}[flags.pop("cache")]
        words += [f"--{name.replace('_', '-')} {whole(value)}" for name, value in flags.items() if value is not None]
        return " ".join(words)

    def _spelled_inspect(self, checkpoint: str, folder: Path) -> str:
        flags = {
            "model": self.model and seen_from(folder, self.model, may_be_a_name=True),
            "layers": self.layers,
            "max-tokens": whole(self.max_tokens),
            "text": self.text,
            "norm-scaling-factor": self.norm_scaling_factor,
        }
        words = ["inspect", checkpoint if is_published(checkpoint) else seen_from(folder, checkpoint)]
        words += [seen_from(folder, self.data), *(f"--{name} {value}" for name, value in flags.items() if value)]
        return " ".join(words)

    def default_folder(self) -> Path:
        if self.checkpoint:
            location = without_file(self.checkpoint)
            if is_published(location):
                name = re.sub(r"^(hf://[^/]*/|saelens:)", "", location)
            else:
                name = Path(location).expanduser().resolve().name
            return Path("inspect-" + re.sub(r"[^\w.-]+", "-", name).strip("-"))
        if self.by:
            return Path("study-" + re.sub(r"[^\w-]+", "-", Path(self.data).name.partition(".")[0] or "data").strip("-"))
        if self.tuned:
            start = "diff"
        elif self.transcoders:
            start = "cross-layer" if self.cross_layer else "transcoders"
        else:
            start = "sae"
        return Path(f"{start}-" + re.sub(r"[^\w.-]+", "-", Path(self.tuned or self.model).expanduser().resolve().name))


def whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) else value


def seen_from(folder: Path, text: str, may_be_a_name: bool = False) -> str:
    """A path as the project file must spell it: relative if it is near, so that both can move together."""
    path = Path(text).expanduser()
    if is_url(text) or (may_be_a_name and not path.is_dir()):
        return text
    relative = os.path.relpath(Path(os.path.abspath(path)), folder.resolve())
    if relative.split("/").count("..") <= 1:
        return relative
    return os.path.abspath(path)
