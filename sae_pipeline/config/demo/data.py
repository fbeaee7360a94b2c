"""Writing the demo's ordinary folders from data that ships with CPython and scikit-image."""

import importlib.util
import shutil
from pathlib import Path

from filelock import FileLock
from PIL import Image

from sae_pipeline.errors import ConfigError

_PHOTOS = {
    "train/scenes": ("astronaut.png", "chelsea.png", "rocket.jpg", "camera.png"),
    "train/textures": ("brick.png", "grass.png"),
    "train/science": ("ihc.png", "retina.jpg", "hubble_deep_field.jpg"),
    "val/scenes": ("coffee.png",),
    "val/textures": ("gravel.png",),
}
_TILES_PER_SIDE = 4


def write_demo(root: Path) -> None:
    """The project file comes last, as the sign that all is there."""
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise ConfigError(
            "The demo's photos come with the `demo` extra (scikit-image). Install that, "
            "or start a project of your own with `sae-pipeline init DIR`."
        )
    root.mkdir(exist_ok=True)
    with FileLock(root / ".lock"):
        if not (root / "sae.yaml").exists():
            _write_docs(root / "data" / "docs")
            _write_tiles(Path(package.origin).with_name("data"), root / "data" / "photos")
            shutil.copyfile(Path(__file__).with_name("CREDITS.md"), root / "data" / "CREDITS.md")
            shutil.copyfile(Path(__file__).with_name("sae.yaml"), root / "sae.tmp")
            (root / "sae.tmp").replace(root / "sae.yaml")


def _write_docs(folder: Path) -> None:
    """Some topics repeat others whole, so each paragraph is written once: none may be in both splits."""
    from pydoc_data.topics import topics

    folder.mkdir(parents=True, exist_ok=True)
    seen: set[str] = set()
    for name, text in sorted(topics.items(), key=lambda topic: len(topic[1])):
        new = [paragraph for paragraph in text.split("\n\n") if paragraph not in seen]
        seen.update(new)
        if new:
            (folder / f"{name}.txt").write_text("\n\n".join(new), encoding="utf-8")


def _write_tiles(source: Path, folder: Path) -> None:
    for place, names in _PHOTOS.items():
        (folder / place).mkdir(parents=True, exist_ok=True)
        for name in names:
            with Image.open(source / name) as photo:
                side = min(photo.size) // 2
                for row in range(_TILES_PER_SIDE):
                    for column in range(_TILES_PER_SIDE):
                        left = column * (photo.width - side) // (_TILES_PER_SIDE - 1)
                        top = row * (photo.height - side) // (_TILES_PER_SIDE - 1)
                        tile = photo.crop((left, top, left + side, top + side)).convert("RGB")
                        tile.save(folder / place / f"{Path(name).stem}_{row}{column}.jpg", quality=92)
