"""The rows that every trainer gets, as `train.npy` and `val.npy`. Plain transformers makes them, once per folder."""

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

TRAIN_ROWS, VAL_ROWS = 524_288, 30_000
_PHOTOS = "astronaut.png brick.png camera.png chelsea.png coffee.png grass.png gravel.png hubble_deep_field.jpg"
_PHOTOS += " ihc.png motorcycle_left.png retina.jpg rocket.jpg"


def python_docs(work: Path) -> Path:
    """A folder of text that needs no download, which is enough for timing."""
    from pydoc_data.topics import topics

    (work / "text").mkdir(parents=True, exist_ok=True)
    (work / "text" / "python.txt").write_text("\n".join(topics.values()), "utf-8")
    return work / "text"


def cached(folder: Path, make: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Path:
    if not (folder / "val.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in zip(("train.npy", "val.npy"), make(), strict=True):
            np.save(folder / name, rows)
    return folder


@torch.no_grad()
def _harvest(model: Any, site: str, batches: Iterable[torch.Tensor], rows: int) -> np.ndarray:
    """Without position 0."""
    found: list[torch.Tensor] = []
    with model.get_submodule(site).register_forward_hook(lambda _, __, out: found.append(out[:, 1:].half().cpu())):
        for batch in batches:
            model(batch.to(model.device))
    return torch.cat(found).flatten(0, 1)[:rows].numpy()


def gpt2_rows(text: Path, name: str, device: str, train_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`transformer.h.5` on windows of BOS and 127 tokens, in shuffled runs of 16 windows."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)
    model.h = model.h[:6]
    texts = [path.read_text("utf-8-sig", "replace") for path in sorted(text.rglob("*.txt"))]
    ids = torch.tensor([token for each in tokenizer(texts, verbose=False)["input_ids"] for token in each])
    runs = ids[: len(ids) // 2032 * 2032].view(-1, 16, 127)
    runs = runs[torch.randperm(len(runs), generator=torch.Generator().manual_seed(0))]
    runs = torch.nn.functional.pad(runs, (1, 0), value=tokenizer.bos_token_id)
    held_out, wanted = VAL_ROWS // 2032 + 1, train_rows // 2032 + 1
    if len(runs) < held_out + wanted:
        raise SystemExit(f"{text} holds {len(ids):,} tokens, and this needs {(held_out + wanted) * 2032:,}.")
    model.to(device)
    return _harvest(model, "h.5", runs[held_out:][:wanted], train_rows), _harvest(
        model, "h.5", runs[:held_out], VAL_ROWS
    )


def dino_rows(name: str, device: str, train_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`encoder.layer.9` on random crops of scikit-image's photos. The right third of each photo is held out."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.float32).to(device)
    model.encoder.layer = model.encoder.layer[:10]
    folder = Path(str(importlib.util.find_spec("skimage").origin)).with_name("data")
    photos, random = [Image.open(folder / file).convert("RGB") for file in _PHOTOS.split()], np.random.default_rng(0)

    def crop(left: float, right: float) -> torch.Tensor:
        photo = photos[random.integers(len(photos))]
        side = random.uniform(0.4, 1) * min(photo.height, (right - left) * photo.width)
        x, y = random.uniform(left * photo.width, right * photo.width - side), random.uniform(0, photo.height - side)
        pixels = np.array(photo.resize((224, 224), box=(x, y, x + side, y + side))) / 255
        return torch.from_numpy((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(2, 0, 1).float()

    def split(left: float, right: float, rows: int) -> np.ndarray:
        batches = (torch.stack([crop(left, right) for _ in range(16)]) for _ in range(-(-rows // 4096)))
        return _harvest(model, "encoder.layer.9", batches, rows)

    return split(0, 0.66, train_rows), split(0.66, 0.999, VAL_ROWS)


def planted_directions() -> np.ndarray:
    directions = np.random.default_rng(0).normal(size=(1024, 256)).astype(np.float32)
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def planted_rows(train_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """8 of 1,024 features per row on average, with frequencies that fall as rank^-0.5, plus noise."""
    directions, random = planted_directions(), np.random.default_rng(1)
    chance = np.arange(1, 1025) ** -0.5
    parts = []
    for _ in range((train_rows + VAL_ROWS) // 8192 + 1):
        fires = random.random((8192, 1024), np.float32) < 8 * chance / chance.sum()
        codes = fires * (0.5 + random.random(fires.shape, np.float32))
        parts.append((codes @ directions + 0.02 * random.standard_normal((8192, 256), np.float32)).astype(np.float16))
    rows = np.concatenate(parts)
    return rows[:train_rows], rows[train_rows:][:VAL_ROWS]
