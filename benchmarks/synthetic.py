"""SynthSAEBench at a quarter of its size, from SAELens's own generator. It runs in the peers' environment."""

from pathlib import Path

import numpy as np
import torch

from benchmarks import measuring
from benchmarks.measuring import Job

FEATURES = 4096
WIDTH = 256
VAL_ROWS = 100_000


def generate(job: Job) -> Job:
    """Beside the rows, writes the true directions, and the (row, feature) pairs that fire in `val.npy`."""
    from sae_lens import synthetic

    hierarchy = synthetic.HierarchyConfig(
        job["roots"],
        job["branching"],
        job["depth"],
        mutually_exclusive_portion=job["exclusive"],
        compensate_probabilities=True,
        scale_children_by_parent=True,
    )
    config = synthetic.SyntheticModelConfig(
        FEATURES,
        WIDTH,
        synthetic.ZipfianFiringProbabilityConfig(exponent=0.5, max_prob=0.4, min_prob=5e-4),
        hierarchy,
        correlation=synthetic.LowRankCorrelationConfig(rank=25, correlation_scale=0.1),
        std_firing_magnitudes=synthetic.FoldedNormalMagnitudeConfig(mean=0.5, std=0.5),
        mean_firing_magnitudes=synthetic.LinearMagnitudeConfig(start=5, end=4),
        bias=0.5,
        seed=job["seed"],
    )
    model = synthetic.SyntheticModel(config)
    folder = Path(job["rows"])
    torch.manual_seed(job["seed"])
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "train.npy", torch.cat([model.sample(512).half() for _ in range(job["train_rows"] // 512)]))
    rows = []
    fired = []
    for start in range(0, VAL_ROWS, 1000):
        part, codes = model.sample_with_features(1000)
        rows.append(part.half())
        fired.append((codes > 0).nonzero() + torch.tensor([start, 0]))
    np.save(folder / "directions.npy", model.feature_dict.feature_vectors.detach())
    np.save(folder / "fired.npy", torch.cat(fired))
    np.save(folder / "val.npy", torch.cat(rows))
    return {"l0": sum(map(len, fired)) / VAL_ROWS}


if __name__ == "__main__":
    measuring.serve({"generate": generate})
