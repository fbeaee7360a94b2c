"""Sparse probes on a fixed subset of sae-probes' tasks (Kantamneni et al., 2025), whose data is in its wheel.

As there, a text is its last token's row, and latents are picked by the gap between the classes' mean codes.
"""

from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import mannwhitneyu

from benchmarks.measuring import bfloat16_is_faster
from benchmarks.planting import read_set
from benchmarks.rows import model_up_to
from sae_pipeline import Sae

TASKS = (5, 6, 7, 21, 22, 23, 92, 96, 105, 114, 118, 123, 126, 139, 149, 154)
"""Binary tasks with short texts."""
SIZES = (1, 16)
_PER_CLASS = 384
_TOKENS = 48


@torch.no_grad()
def task_rows(wheel: Path, saved: Path) -> dict[int, torch.Tensor]:
    """Of GPT-2's `h.5`, with the classes in turns."""
    if not saved.exists():
        from transformers import AutoTokenizer

        name = "openai-community/gpt2"
        found = {}
        outputs = []
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = model_up_to(name, "h.5")
        model.h[5].register_forward_hook(lambda _, __, out: outputs.append(out[:, -1].clone()))
        is_quick = bfloat16_is_faster("cpu")
        for task in TASKS:
            ids = [[tokenizer.bos_token_id, *each[-_TOKENS:]] for each in tokenizer(_texts(wheel, task))["input_ids"]]
            found[str(task)] = np.empty((len(ids), 768), np.float32)
            lengths = np.array(list(map(len, ids)))
            for length in np.unique(lengths):
                (own,) = np.nonzero(lengths == length)
                with torch.autocast("cpu", torch.bfloat16, is_quick):
                    model(torch.tensor([ids[at] for at in own]))
                found[str(task)][own] = outputs.pop().float()
        np.savez(saved, **found)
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
