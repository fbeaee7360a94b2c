"""The rows that every trainer gets, as `train.npy` and `val.npy`. Plain transformers makes them, once per folder."""

import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import measuring

VAL_ROWS = 30_000
_RUN_TOKENS = 16 * 127
HELD_OUT_RUNS = VAL_ROWS // _RUN_TOKENS + 1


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
    """Without position 0. An MLP's input goes in front of its output.

    Millions of rows are computed in bfloat16 where that is faster.
    """
    is_quick = rows > 1 << 20 and measuring.bfloat16_is_faster(model.device.type)
    found: list[torch.Tensor] = []

    def keep(_: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        found.append((torch.cat([inputs[0], output], 2) if site.endswith(".mlp") else output)[:, 1:].half().cpu())

    with model.get_submodule(site).register_forward_hook(keep):
        for batch in batches:
            with torch.autocast(model.device.type, torch.bfloat16, is_quick):
                model(batch.to(model.device))
    return torch.cat(found).flatten(0, 1)[:rows].numpy()


def with_source_code(text: Path) -> list[Path]:
    """Python's and NumPy's source files make eight books up to over five million tokens."""
    skipped = {"site-packages", "dist-packages", "test", "encodings"}
    python = (path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if skipped.isdisjoint(path.parts))
    return [*sorted(text.rglob("*.txt")), *sorted(python), *sorted(Path(np.__file__).parent.rglob("*.py"))]


def window_runs(files: list[Path], name: str) -> torch.Tensor:
    """[runs, 16, 128]: windows of BOS (or CLS) and 127 tokens, in shuffled runs. The first are held out."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [path.read_text("utf-8-sig", "replace") for path in files]
    tokens = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    ids = torch.tensor([token for each in tokens for token in each])
    runs = ids[: len(ids) // _RUN_TOKENS * _RUN_TOKENS].view(-1, 16, 127)
    runs = runs[torch.randperm(len(runs), generator=torch.Generator().manual_seed(0))]
    first_token = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return torch.nn.functional.pad(runs, (1, 0), value=first_token)


def text_rows(files: list[Path], name: str, site: str, device: str, train_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A block's or an MLP's training rows and held-out rows."""
    runs = window_runs(files, name)
    model = model_up_to(name, site.removesuffix(".mlp")).to(device)
    wanted = train_rows // _RUN_TOKENS + 1
    if len(runs) < HELD_OUT_RUNS + wanted:
        needed = (HELD_OUT_RUNS + wanted) * _RUN_TOKENS
        raise SystemExit(f"The text holds {len(runs) * _RUN_TOKENS:,} tokens, and this needs {needed:,}.")
    train = _harvest(model, site, runs[HELD_OUT_RUNS:][:wanted], train_rows)
    return train, _harvest(model, site, runs[:HELD_OUT_RUNS], VAL_ROWS)


@torch.no_grad()
def last_rows(name: str, block: str, sequences: list[list[int]]) -> np.ndarray:
    """The block's row at the last token of each sequence."""
    model = model_up_to(name, block)
    outputs = []
    model.get_submodule(block).register_forward_hook(lambda _, __, out: outputs.append(out[:, -1].clone()))
    is_quick = measuring.bfloat16_is_faster("cpu")
    found = np.empty((len(sequences), model.config.hidden_size), np.float32)
    lengths = np.array([len(each) for each in sequences])
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for batch in np.split(alike, range(256, len(alike), 256)):
            with torch.autocast("cpu", torch.bfloat16, is_quick):
                model(torch.tensor([sequences[at] for at in batch]))
            found[batch] = outputs.pop().float()
    return found


def model_up_to(name: str, block: str) -> Any:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    blocks, _, number = block.rpartition(".")
    del model.get_submodule(blocks)[int(number) + 1 :]
    model.config.use_cache = False
    return model


def gpt2_rows(text: Path, name: str, device: str, train_rows: int, site: str = "h.5") -> tuple[np.ndarray, np.ndarray]:
    return text_rows(sorted(text.rglob("*.txt")), name, site, device, train_rows)
