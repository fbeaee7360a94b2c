"""What an attached SAE with no edit costs a forward pass, and how near `attribute`'s estimates are to ablations."""

import argparse
import statistics
import time

import torch

from benchmarks import measuring
from sae_pipeline import load_sae

PREDICTIONS = [
    ("The capital of France is", " Paris", " London"),
    ("The captain gave orders, and the crew obeyed", " him", " her"),
    ("The keys to the cabinet", " are", " is"),
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="an SAE of a language model")
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    flags = parser.parse_args()
    probe = load_sae(flags.checkpoint, flags.device).attach()
    print(measuring.hardware(flags.device))
    for text, target, versus in PREDICTIONS:
        estimated, measured = (probe.attribute(text, target, versus=versus, exact=n).flatten() for n in (0, 10**6))
        correlation = torch.corrcoef(torch.stack([estimated, measured])[:, estimated != 0])[0, 1]
        found = torch.isin(measured.abs().topk(10).indices, estimated.abs().topk(32).indices).sum()
        print(f"{text!r}: correlation {correlation:.2f}; its 32 largest hold {found} of the 10 largest effects")
    probe.detach()

    def seconds(ids: torch.Tensor) -> float:
        start = time.perf_counter()
        probe.model(ids)
        measuring.wait(flags.device)
        return time.perf_counter() - start

    for length in (1, 128):
        ids = torch.arange(length, device=flags.device)[None]
        ratios = []
        for _ in range(41):  # in turns, so that both meet the same load
            bare = seconds(ids)
            with probe:
                ratios.append(seconds(ids) / bare)
        print(f"A pass over {length} tokens takes {statistics.median(ratios):.3f} times as long when attached")


if __name__ == "__main__":
    main()
