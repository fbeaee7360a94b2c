"""The time that `sae-pipeline serve` takes for a sentence's features, beside the bare model's forward pass."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import measuring
from sae_pipeline.config.loading import load_project
from testbed.served import served

SENTENCE = "When the storm had passed, the captain ordered the crew to repair the sails and steer for the nearest port."
ROUNDS = 30


def seconds(work: Callable[[], object]) -> float:
    time.sleep(0.2)  # or the other process's threads would still be spinning
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a folder that `sae-pipeline train` built on a hub's language model")
    project = load_project(parser.parse_args().project)
    model_name = next(iter(project.activations.values())).model
    model = AutoModelForCausalLM.from_pretrained(model_name)
    ids = AutoTokenizer.from_pretrained(model_name)(SENTENCE, return_tensors="pt")["input_ids"]
    with served(project.file) as server:
        tab = server.tab(next(iter(project.saes)))
        sides = (lambda: model(ids), lambda: tab.ask("features", text=SENTENCE))
        bare, answer = 1000 * np.median([list(map(seconds, sides)) for _ in range(ROUNDS)], 0)
    print(measuring.hardware("cpu"))
    print(f"{model_name}, {ids.shape[1]} tokens: {answer:.0f} ms over HTTP, and {bare:.0f} ms for the bare pass.")


if __name__ == "__main__":
    main()
