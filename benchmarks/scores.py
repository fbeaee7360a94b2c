"""Scores of a checkpoint, the same for ours and a peer's."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline import Sae

SAME_FEATURE = 0.7
"""The cosine between decoder rows above which two dictionaries share a feature."""


@torch.no_grad()
def score(sae: Sae, rows: Path) -> dict[str, float]:
    """On `val.npy`. Where the true features are known, each latent is judged as a detector of the nearest one."""
    val = torch.from_numpy(np.load(rows / "val.npy")).to(sae.b_dec)
    error = 0.0
    fired = []
    for x in val.split(2048):
        codes = sae.encode(x)
        error += float((sae.decode(codes) - x).double().square().sum())
        fired.append(codes != 0)
    fires = torch.cat(fired).cpu()
    counts = _counts(fires)
    found = {"fvu": error / float((val - val.mean(0)).double().square().sum()), "l0": float(counts.sum()) / len(val)}
    found["unfired"] = float((counts == 0).float().mean())
    if (rows / "fired.npy").exists():
        directions = normalize(torch.from_numpy(np.load(rows / "directions.npy")))
        truth = torch.zeros(len(val), len(directions), dtype=torch.bool)
        truth[*torch.from_numpy(np.load(rows / "fired.npy")).T] = True
        nearest = (sae.W_dec.cpu() @ directions.T).abs().argmax(1)
        row, latent = fires.nonzero().T
        hits = latent[truth[row, nearest[latent]]].bincount(minlength=sae.latents)
        found["f1"] = float((2 * hits / (counts + _counts(truth)[nearest]).clamp(min=1)).mean())
    return found


def _counts(fires: Tensor) -> Tensor:
    return fires.nonzero()[:, 1].bincount(minlength=fires.shape[1])


@torch.no_grad()
def reproduced(sae: Sae, other: Sae) -> float:
    """The share of a dictionary's latents that another has too, where each is the other's nearest."""
    cosines = normalize(sae.W_dec) @ normalize(other.W_dec).T
    best, nearest = cosines.max(1)
    is_mutual = cosines.argmax(0)[nearest] == torch.arange(sae.latents, device=nearest.device)
    return float((is_mutual & (best > SAME_FEATURE)).float().mean())


def supervised_f1(rows: Path, latents: int) -> float:
    """For comparison: least-squares detectors of the commonest true features, each at its best threshold."""
    x = torch.from_numpy(np.load(rows / "val.npy")).float()
    fired = torch.from_numpy(np.load(rows / "fired.npy"))
    truth = torch.zeros(len(x), int(fired[:, 1].max()) + 1, dtype=torch.bool)
    cut = len(x) * 7 // 10
    truth[*fired.T] = True
    truth = truth[:, fired[:, 1].bincount().topk(latents).indices].float()
    x = x - x[:cut].mean(0)
    weights = torch.linalg.solve(x[:cut].T @ x[:cut], x[:cut].T @ truth[:cut])
    hits = truth[cut:].gather(0, (x[cut:] @ weights).argsort(0, descending=True)).cumsum(0)
    return float((2 * hits / (torch.arange(1, len(hits) + 1)[:, None] + hits[-1])).amax(0).mean())
