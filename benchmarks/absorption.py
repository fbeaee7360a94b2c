"""Absorption by first letters, after SAEBench's mean absorption fraction (Chanin et al., 2024).

A probe finds each letter's direction, and a few main latents stand for the letter. On a word where they carry less of
that direction than the row has, other latents that lean the same way may carry it: those have absorbed the letter.
"""

import string
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, one_hot

from benchmarks.rows import last_rows
from sae_pipeline import Sae

_PROMPT = " river has the first letter: R\n"
_WORDS = 16_000
_LEAST_PROBE_F1 = 0.6
_MOST_MAIN = 10
_LEAST_GAIN = 0.03
"""A further latent is a main one if it raises the F1 of the letter's detection by this much."""
_LEAST_COSINE = 0.1
_MOST_ABSORBERS = 3
_LEAST_SHARE = 0.4
"""Of the row's part along the letter's direction, that the absorbers must carry."""


class Spelling(NamedTuple):
    rows: Tensor
    """Of one word each. The first four fifths are for fitting."""
    letters: Tensor
    """[words, 26]: whether the word starts with the letter."""
    directions: Tensor
    """[26, width]"""
    detected: Tensor
    """[words, 26]: what the probes say."""

    @property
    def cut(self) -> int:
        return len(self.rows) * 4 // 5


def spelling(name: str, block: str, saved: Path) -> Spelling:
    """For words of the model's vocabulary, each after one example of the task."""
    if not saved.exists():
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
        texts = {token: tokenizer.decode([token]).removeprefix(" ") for token in range(len(tokenizer))}
        words = [token for token, text in texts.items() if text.isascii() and text.isalpha()]
        words = np.random.default_rng(0).permutation(words)[:_WORDS].tolist()
        prompt = [tokenizer.bos_token_id, *tokenizer(_PROMPT, add_special_tokens=False)["input_ids"]]
        rows = torch.from_numpy(last_rows(name, block, [[*prompt, token] for token in words]))
        numbers = torch.tensor([string.ascii_lowercase.index(texts[token][0].lower()) for token in words])
        np.savez(saved, **_with_probes(rows, one_hot(numbers, 26).bool())._asdict())
    return Spelling(**{key: torch.from_numpy(values) for key, values in np.load(saved).items()})


def _with_probes(rows: Tensor, letters: Tensor) -> Spelling:
    cut = len(rows) * 4 // 5
    x = (rows - rows.mean(0)) / rows.var(0).mean().sqrt()
    weights = torch.zeros((26, x.shape[1]), requires_grad=True)
    biases = torch.zeros(26, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, biases], max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        errors = binary_cross_entropy_with_logits(x[:cut] @ weights.T + biases, letters[:cut].float(), reduction="sum")
        total = (errors + 10 * weights.square().sum()) / cut
        total.backward()
        return total

    optimizer.step(loss)
    return Spelling(rows, letters, normalize(weights.detach()), x @ weights.T + biases > 0)


def _f1(said: Tensor, truth: Tensor) -> Tensor:
    """For each column of `said`."""
    return 2 * (said & truth[:, None]).sum(0) / (said.sum(0) + truth.sum())


def _main_latents(fires: Tensor, truth: Tensor) -> list[int]:
    """One after another, those whose firing best detects the letter together."""
    fires_on_letter = fires[truth].sum(0)
    candidates = (fires_on_letter / (fires.sum(0) + truth.sum())).topk(64).indices
    fires = fires[:, candidates]
    main: list[int] = []
    said = torch.zeros_like(truth)
    reached = 0.0
    while len(main) < _MOST_MAIN:
        f1, best = _f1(fires | said[:, None], truth).max(0)
        if main and f1 < reached + _LEAST_GAIN:
            break
        main.append(int(candidates[best]))
        said |= fires[:, best]
        reached = float(f1)
    return main


@torch.no_grad()
def absorption(sae: Sae, words: Spelling) -> dict[str, float]:
    """Means over the letters that the model knows. `letter_f1` says whether the main latents detect them at all."""
    cut = words.cut
    codes = torch.cat([sae.encode(rows).cpu() for rows in words.rows.split(2048)])
    fires = codes != 0
    decoder = sae.W_dec.cpu()
    fractions = []
    f1s = []
    for direction, truth, detected in zip(words.directions, words.letters.T, words.detected.T, strict=True):
        if _f1(detected[cut:, None], truth[cut:]) < _LEAST_PROBE_F1:
            continue
        main = _main_latents(fires[:cut], truth[:cut])
        f1s.append(float(_f1(fires[cut:, main].any(1, keepdim=True), truth[cut:])))

        judged = cut + (truth & detected)[cut:].nonzero()[:, 0]
        along = codes[judged] * (decoder @ direction)
        whole = (words.rows[judged] - words.rows.mean(0)) @ direction
        of_main = along[:, main].sum(1).clamp(min=0)
        may_absorb = normalize(decoder) @ direction >= _LEAST_COSINE
        may_absorb[main] = False
        of_absorbers = (along * may_absorb).topk(_MOST_ABSORBERS).values.sum(1)
        absorbed = torch.minimum(of_absorbers, whole - of_main)
        counts = (of_main < whole) & (of_absorbers >= _LEAST_SHARE * whole)
        fractions.append(float(torch.where(counts, absorbed / (absorbed + of_main), 0).mean()))
    return {"absorption": float(np.mean(fractions)), "letter_f1": float(np.mean(f1s)), "letters": len(f1s)}
