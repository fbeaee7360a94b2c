"""`sae-pipeline train`: a project file from the names of a model and some data."""

import dataclasses
import io
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from sae_pipeline.config.activations import HarvestedSet, Site
from sae_pipeline.config.datasets import ImageDataset, TextDataset
from sae_pipeline.config.layers import parse_layers
from sae_pipeline.config.loading import parse_project
from sae_pipeline.config.paths import is_url, without_secrets
from sae_pipeline.config.suffixes import PICTURES, RECORDS, TAR
from sae_pipeline.datasets.files.scan import Scanner
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.pipeline.plan import make_plan
from sae_pipeline.pipeline.printout import free_disk
from sae_pipeline.runtime import format_bytes
from sae_pipeline.stages import pipeline_of
from sae_pipeline.store.store import Store

MOST_CACHED_BYTES = 10**10
"""Cached rows serve many epochs and later SAEs at no cost, so they are worth this much disk."""
_HEADER = "# Written by: sae-pipeline train {}\n# It is yours to edit. `sae-pipeline build` builds it.\n"
_KIND_OF_FIELD = {
    "messages": "chat",
    "conversations": "chat",
    "conversation": "chat",
} | dict.fromkeys(("image", "img", "jpg", "png", "webp"), "images")


@dataclasses.dataclass(frozen=True)
class Request:
    model: str
    data: str
    layers: str | None = None
    max_tokens: float | None = None
    max_items: float | None = None
    context: int | None = None
    latents: int | None = None
    k: int | None = None
    cache: bool | None = None
    architecture: str | None = None

    def spelled(self, folder: Path) -> str:
        flags = dataclasses.asdict(self)
        words = [_seen_from(folder, flags.pop("model"), may_be_a_name=True), _seen_from(folder, flags.pop("data"))]
        words += {True: ["--cache"], False: ["--no-cache"], None: []}[flags.pop("cache")]
        words += [f"--{name.replace('_', '-')} {_whole(value)}" for name, value in flags.items() if value is not None]
        return " ".join(words)

    def default_folder(self) -> Path:
        return Path("sae-" + re.sub(r"[^\w.-]+", "-", Path(self.model).expanduser().resolve().name))


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) else value


def _seen_from(folder: Path, text: str, may_be_a_name: bool = False) -> str:
    """A path as the project file must spell it: relative if it is near, so that both can move together."""
    path = Path(text).expanduser()
    if is_url(text) or (may_be_a_name and not path.is_dir()):
        return text
    relative = os.path.relpath(Path(os.path.abspath(path)), folder.resolve())
    return relative if relative.split("/").count("..") <= 1 else os.path.abspath(path)


def write_project(request: Request, folder: Path, device: str, say: Callable[[str], None]) -> Path:
    """A project that the same request wrote stays as it is, with any edits."""
    file, header = folder.absolute() / "sae.yaml", _HEADER.format(request.spelled(folder))
    if without_secrets(request.data) != request.data:
        raise ConfigError("DATA holds a password or a signature, which would be stored. Put it in ~/.netrc instead.")
    if file.exists():
        if not file.read_text().startswith(header.partition("\n")[0] + "\n"):
            raise ConfigError(
                f"{file} is another project. Edit it and run `sae-pipeline build -p {file}`, or choose another --out."
            )
        return file
    settings = _settings(request, folder, say)
    harvest, is_new = settings["activations"]["model"], not folder.exists()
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
    harvest |= {"keep_shards": False} if caches else {"cache": False}
    if caches:
        say(f"Caching the activations, which take about {format_bytes(size)}.")
    else:
        say(
            f"Streaming: the model runs during training. Cached, the activations would take about {format_bytes(size)}."
        )
    yaml, text = YAML(), io.StringIO()
    yaml.width = 10_000
    yaml.dump(settings, text)
    file.write_text(header + text.getvalue())
    say(f"Wrote {file}")
    return file


def _settings(request: Request, folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    from sae_pipeline.models.adapter import ModelSpec
    from sae_pipeline.models.listing import list_sites
    from sae_pipeline.models.loading import is_diffusion, native_resolution

    config = HarvestedSet(dataset="data", model=request.model, sites={"any": Site(module="any")})
    if not config.is_pretrained:
        raise ConfigError(f"`train` takes a hub name or a folder. For {request.model}, start from `sae-pipeline init`.")
    identity = "" if Path(request.model).expanduser().is_dir() else f"{request.model}@"
    kind, more = describe_data(request.data, folder)
    spec = ModelSpec(config, identity, Path.cwd(), "train", kind, {})
    if kind == "text" and is_diffusion(spec):
        spec = dataclasses.replace(spec, kind=(kind := "prompts"))
    pattern, blocks = _blocks([site.module for site in list_sites(spec)], request.model)
    layers = _layers(request.layers, blocks, request.model)
    say(f"{request.data} is {kind}. {request.model} has {len(blocks)} blocks, {pattern}.")

    dataset: dict[str, Any] = {"kind": kind, "path": _seen_from(folder, request.data)} | (
        more if kind == "text" else {}
    )
    if kind == "images":
        dataset["resolutions"] = [native_resolution(spec) or 224]
    asked = {key: _whole(value) for key, value in dataclasses.asdict(request).items() if value is not None}
    dataset |= {key: asked[key] for key in ("context", "max_tokens", "max_items") if key in asked}
    harvest: dict[str, Any] = {"dataset": "data", "model": _seen_from(folder, request.model, may_be_a_name=True)}
    if len(layers) == 1:
        harvest["sites"] = {"resid": pattern.replace("*", str(layers[0]))}
    else:
        is_range = layers == list(range(layers[0], layers[-1] + 1))
        harvest["layers"] = f"{layers[0]}-{layers[-1]}" if is_range else ",".join(map(str, layers))
        harvest["sites"] = {"resid": pattern}
    sae = {"data": "model/resid", "architecture": request.architecture or "matryoshka", "on_new_data": "continue"}
    sae |= {key: asked[key] for key in ("latents", "k") if key in asked}
    return {"datasets": {"data": dataset}, "activations": {"model": harvest}, "saes": {"resid": sae}}


def describe_data(data: str, folder: Path) -> tuple[str, dict[str, str]]:
    """Its kind and further keys, by the kind of file that holds the most bytes, and by the first record's fields."""
    from sae_pipeline.datasets.decoder import BadFileError, Notes
    from sae_pipeline.datasets.files.raw_file import RawFile, RawFolder
    from sae_pipeline.datasets.records.formats import records
    from sae_pipeline.datasets.records.record import Fields, label_in

    largest, sizes = dict[str, RawFile](), Counter[str]()
    for config in (TextDataset(kind="text", path=data), ImageDataset(kind="images", path=data)):
        files = config.raw_files(Path.cwd(), "DATA")
        scanner = Scanner(Store(folder / "artifacts"), "files/data", files, read_only=True)
        if found := list(scanner.found()):
            sizes[config.kind] = sum(file.size for file in found)
            largest[config.kind] = RawFolder(scanner, False).file(max(found, key=lambda file: file.size))
    if not sizes:
        raise DataError(f"DATA: {without_secrets(data)} holds no text, chat or image files. Correct the path.")
    file = largest[sizes.most_common(1)[0][0]]
    if file.form in (*PICTURES, TAR) or file.form not in RECORDS:
        return "images" if file.form in (*PICTURES, TAR) else "text", {}
    try:
        fields = Fields("text_field", (*_KIND_OF_FIELD, "text", "input_ids", "token_ids", "tokens"), ("label",), "text")
        first = next(records(file, fields, None, notes := Notes()), None)
    except BadFileError as error:
        raise DataError(f"DATA: {file}: {error} For other fields, start from `sae-pipeline init`.") from None
    if first is None:
        raise DataError(
            f"DATA: {file}: {notes.reason or 'it is empty.'} For other fields, start from `sae-pipeline init`."
        )
    return _KIND_OF_FIELD.get(first.field, "text"), {"label_field": "label"} if label_in(
        first.fields, ("label",)
    ) else {}


def _blocks(modules: list[str], model: str) -> tuple[str, list[int]]:
    """The longest list of modules that is in no other."""
    lists: dict[str, list[int]] = {}
    for name in modules:
        if found := re.fullmatch(r"((?:[^.]*[^.\d][^.]*\.)+)(\d+)", name):
            lists.setdefault(f"{found[1]}*", []).append(int(found[2]))
    if not lists:
        raise ConfigError(
            f"{model} has no list of blocks. Pick from `sae-pipeline sites`, and use `sae-pipeline init`."
        )
    return max(lists.items(), key=lambda pair: len(pair[1]))


def _layers(asked: str | None, blocks: list[int], model: str) -> list[int]:
    if asked in (None, "all"):
        return blocks if asked else [blocks[(len(blocks) - 1) // 2]]
    try:
        layers = parse_layers(asked)
    except ValueError as error:
        raise ConfigError(f"--layers: {error}.") from None
    if absent := [layer for layer in layers if layer not in blocks]:
        raise ConfigError(f"--layers: {model} has no layer {absent[0]}. Choose from {blocks[0]} to {blocks[-1]}.")
    return layers
