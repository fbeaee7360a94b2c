"""Real texts from sae-probes' wheel (Kantamneni et al., 2025), and themes to plant in them.

A model wrote the clauses in `themes.txt`. The defaults were chosen on the `tuning` themes, and on other texts.
"""

import io
import zipfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
from pyarrow import csv

from sae_pipeline.analysis.features.words import content_words

_LOWEST_RATE = 0.02
_HIGHEST_RATE = 0.3


class Planted(NamedTuple):
    texts: list[str]
    is_in_group: np.ndarray
    has_theme: dict[str, np.ndarray]
    rates: dict[str, float]
    words: dict[str, set[str]]
    """Those that stand in one theme alone."""


def read_set(wheel: Path, task: int) -> pyarrow.Table:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if f"cleaned_data/{task}_" in name)
        content = pyarrow.input_stream(io.BytesIO(archive.read(name)), compression="zstd")
    return csv.read_csv(content, parse_options=csv.ParseOptions(newlines_in_values=True))


def labelled_texts(wheel: Path, task: int) -> tuple[list[str], np.ndarray]:
    """Each text once, in a random order, with its target."""
    table = read_set(wheel, task)
    targets = dict(zip(table["prompt"].to_pylist(), table["target"].to_pylist(), strict=True))
    texts = [text for text in targets if text.strip()]
    texts = [texts[at] for at in np.random.default_rng(0).permutation(len(texts))]
    return texts, np.array([targets[text] for text in texts])


def themes(part: str) -> dict[str, list[str]]:
    """The clauses of each `tuning` or `unseen` theme."""
    lines = Path(__file__).with_name("themes.txt").read_text().splitlines()
    own = (line.removeprefix(f"{part} ").split(": ") for line in lines if line.startswith(part))
    return {name: clauses.split("; ") for name, clauses in own}


def plant(texts: list[str], clauses: dict[str, list[str]], seed: int) -> Planted:
    """Half of the texts are the group. Each theme goes into its own share of them, as one clause or two.

    The other half gets as many words from other texts, so that length does not tell the halves apart.
    """
    random = np.random.default_rng(seed)
    is_in_group = random.random(len(texts)) < 0.5
    shares = random.permutation(np.geomspace(_LOWEST_RATE, _HIGHEST_RATE, len(clauses)))
    rates = dict(zip(clauses, shares.tolist(), strict=True))
    is_drawn = {name: random.random(len(texts)) < rate for name, rate in rates.items()}
    planted = []
    for number, text in enumerate(texts):
        parts = [text]
        for name in (name for name in clauses if is_drawn[name][number]):
            wording = ", and ".join(random.choice(clauses[name], random.integers(1, 3), replace=False))
            if not is_in_group[number]:
                wording = " ".join(texts[random.integers(len(texts))].split()[-len(wording.split()) :]).rstrip(".")
            parts.insert(random.integers(len(parts) + 1), f"{wording[:1].upper()}{wording[1:]}.")
        planted.append(" ".join(parts))
    words = {name: set(content_words(" ".join(own))) for name, own in clauses.items()}
    counts = Counter(word for own in words.values() for word in own)
    return Planted(
        planted,
        is_in_group,
        {name: drawn & is_in_group for name, drawn in is_drawn.items()},
        rates,
        {name: {word for word in own if counts[word] == 1} for name, own in words.items()},
    )
