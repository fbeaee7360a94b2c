"""A cross-layer transcoder's training step, against the same step in plain dense autograd."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.measuring import hardware
from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.training.cross_layer import CrossLayerTrainer
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.dictionary.wiring import Wiring

_BATCH = 1024


class Dense(nn.Module):
    """BatchTopK with a skip. It holds only the triangle of decoders, and has no AuxK loss."""

    def __init__(self, layers: int, width: int, latents: int, k: int) -> None:
        super().__init__()
        self.k = k
        self.encoders = nn.ModuleList(nn.Linear(width, latents) for _ in range(layers))
        self.decoders = nn.ModuleList(nn.Linear(latents, (layers - at) * width, bias=False) for at in range(layers))
        self.skips = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, rows: Tensor) -> Tensor:
        inputs, targets = rows.chunk(2, 1)
        inputs = inputs.chunk(len(self.encoders), 1)
        predicted = torch.cat([skip(x) for skip, x in zip(self.skips, inputs, strict=True)], 1)
        for encoder, decoder, x in zip(self.encoders, self.decoders, inputs, strict=True):
            pre = encoder(x).relu()
            top = pre.flatten().topk(self.k * len(x), sorted=False)
            codes = torch.zeros_like(pre).flatten().scatter(0, top.indices, top.values).view_as(pre)
            predicted[:, -decoder.out_features :] += decoder(codes)
        return (predicted.float() - targets).square().mean()


def _seconds(step: Callable[[], None], count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 6, "width": 768, "latents": 6144, "k": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    layers, width, latents, k = vars(parser.parse_args()).values()
    print(hardware("cpu"))
    rows = torch.randn((4 * _BATCH, 2 * layers * width), generator=torch.Generator().manual_seed(0))
    stats = Stats(np.zeros(rows.shape[1]), np.ones(rows.shape[1]), len(rows))
    sample = Sample.of_one_source(rows, stats, _BATCH, Wiring.cross_layer(layers, width))

    def ours(precision: str) -> float:
        config = Training(architecture="batchtopk", latents=latents, k=k, skip=True, precision=precision)
        trainer = CrossLayerTrainer(config, Recipe.of(config, width, 1 << 20, _BATCH), sample)
        return _seconds(lambda: trainer.step([rows.chunk(4)[trainer.steps_done % 4]]), 9)

    def dense(precision: str) -> float:
        model = Dense(layers, width, latents, k)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)

        def step() -> None:
            with torch.autocast("cpu", enabled=precision == "bfloat16"):
                loss = model(rows[:_BATCH])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return _seconds(step, 3)

    for precision in ("float32", "bfloat16"):
        own, theirs = ours(precision), dense(precision)
        print(f"{precision}: {1000 * own:.0f} ms, against {1000 * theirs:.0f} ms, which is {theirs / own:.1f} times")


if __name__ == "__main__":
    main()
