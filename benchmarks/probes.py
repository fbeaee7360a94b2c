"""Sparse probes on a fixed subset of sae-probes' tasks (Kantamneni et al., 2025), whose data is in its wheel.

As there, a text is its last token's row, and latents are picked by the gap between the classes' mean codes.
"""

from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import mannwhitneyu

from benchmarks.planting import read_set
from benchmarks.rows import last_rows
from sae_pipeline import Sae

TASKS = (5, 6, 7, 21, 22, 23, 92, 96, 105, 114, 118, 123, 126, 139, 149, 154)
"""Binary tasks with short texts."""
SIZES = (1, 16)
_PER_CLASS = 384
_TOKENS = 48


def task_rows(wheel: Path, name: str, block: str, saved: Path) -> dict[int, torch.Tensor]:
    """Of that block of the model, with the classes in turns."""
    if not saved.exists():
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
        tokens = [tokenizer(_texts(wheel, task), add_special_tokens=False)["input_ids"] for task in TASKS]
        sequences = [[tokenizer.bos_token_id, *each[-_TOKENS:]] for task in tokens for each in task]
        by_task = np.split(last_rows(name, block, sequences), np.cumsum([len(task) for task in tokens])[:-1])
        np.savez(saved, **dict(zip(map(str, TASKS), by_task, strict=True)))
    return {int(task): torch.from_numpy(rows) for task, rows in np.load(saved).items()}


def _texts(wheel: Path, task: int) -> list[str]:
    table = read_set(wheel, task)
    texts = np.array(table["prompt"].to_pylist(), object)
    targets = np.array(table["target"])
    first, second = (np.random.default_rng(0).permutation(texts[targets == each]) for each in np.unique(targets))
    return [text for pair in zip(first[:_PER_CLASS], second, strict=False) for text in pair]


@torch.no_grad()
def mean_auc(sae: Sae, tasks: dict[int, torch.Tensor], size: int) -> float:
    return float(np.mean([_auc(sae.encode(rows).cpu().double().numpy(), size) for rows in tasks.values()]))


def _auc(codes: np.ndarray, size: int) -> float:
    """Fitted on the first two thirds, and scored on the rest."""
    labels = np.arange(len(codes)) % 2
    cut = len(codes) // 3 * 2
    codes = codes / (codes[:cut].sum(0) / ((codes[:cut] != 0).sum(0) + 1e-6) + 1e-6)
    gaps = np.abs(codes[1:cut:2].mean(0) - codes[:cut:2].mean(0))
    x = np.c_[codes[:, np.argsort(-gaps)[:size]], np.ones(len(codes))]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = x[:cut] @ weights
        total = (np.logaddexp(0, logits) - labels[:cut] * logits).sum() + weights @ weights / 2
        return total, x[:cut].T @ (expit(logits) - labels[:cut]) + weights

    held_out = x[cut:] @ minimize(loss, np.zeros(size + 1), jac=True).x
    return float(mannwhitneyu(held_out[1::2], held_out[::2]).statistic / len(held_out[1::2]) / len(held_out[::2]))
