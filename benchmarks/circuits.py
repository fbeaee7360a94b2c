"""Attribution graphs on a project's transcoders.

scores  gives each set's mean scores on twenty prompts
long    traces a prompt of 512 tokens on GPT-2, with random transcoders, and gives its time and peak memory
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measuring import hardware
from sae_pipeline import load_sae, trace
from sae_pipeline.analysis.circuits.tracer import Tracer
from sae_pipeline.engine.hub.sets import members_of

PROMPTS = (
    "When Mary and John went to the shop, John gave a book to",
    "Mr. Bennet was not at home, and so she wrote a letter to Mr.",
    "The captain of the ship was",
    "It was a dark and stormy",
    "The President of the United",
    "She opened the door and looked out of the",
    "He took off his hat and sat",
    "The whale rose to the surface of the",
    "I have never in my whole",
    "Neither the one nor the",
    "The species of one genus differ from each",
    "On Monday it rained, and it did not stop until",
    "They walked up and",
    "The old man shook his",
    "It is a truth that no one can",
    "We rowed the raft down the",
    "The letter was written by his own",
    "One, two, three, four,",
    "My dear sir, I beg your",
    "The house stood at the top of a",
)
"""A model wrote these, in the manner of old books."""
_LONG_MODEL = "openai-community/gpt2"


def scores(sets: list[str]) -> None:
    for location in sets:
        tracer = Tracer({each: load_sae(each) for each in members_of(location)})
        graphs = [tracer.trace([prompt]) for prompt in PROMPTS]
        table = np.array([(each.replacement, each.completeness, each.faithfulness) for each in graphs])
        active = np.mean([each.active_features / (len(each.tokens) - 1) for each in graphs])
        print(
            f"{location}: L0 {active:.0f}, "
            + "replacement {:.3f}, completeness {:.3f}, faithfulness {:.3f}".format(*table.mean(0))
            + f" (the lowest is {table[:, 2].min():.2f})",
            flush=True,
        )


@torch.no_grad()
def _random_set(folder: Path, text: str, latents: int = 6144, k: int = 32) -> None:
    """With skips, and with thresholds that let k latents fire on each token of the text."""
    model = AutoModelForCausalLM.from_pretrained(_LONG_MODEL)
    inputs: list[torch.Tensor] = []
    for block in model.transformer.h:
        block.mlp.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    model.transformer(AutoTokenizer.from_pretrained(_LONG_MODEL)(text, return_tensors="pt").input_ids)
    random = torch.Generator().manual_seed(0)
    for layer, x in enumerate(inputs):
        encoder, decoder, skip = (torch.randn(rows, 768, generator=random) / 28 for rows in (latents, latents, 768))
        b_enc = -encoder @ x.mean(0)
        threshold = (x @ encoder.T + b_enc).flatten().topk(k * len(x)).values[-1].repeat(latents)
        tensors = {"W_enc": encoder, "W_dec": decoder, "W_skip": skip / 4, "b_enc": b_enc, "b_dec": torch.zeros(768)}
        save_file(tensors | {"activation_function.threshold": threshold}, folder / f"layer_{layer}.safetensors")
    hooks = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
    (folder / "config.yaml").write_text(json.dumps({"model_kind": "transcoder_set", "model_name": _LONG_MODEL} | hooks))


def long(book: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(_LONG_MODEL)
    text = tokenizer.decode(tokenizer(book.read_text()[20_000:23_000]).input_ids[:511])
    with tempfile.TemporaryDirectory() as scratch:
        _random_set(Path(scratch), text)
        start = time.perf_counter()
        graph = trace(scratch, text)
        graph.prune().save(Path(scratch, "page"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{len(graph.tokens)} tokens, {graph.active_features:,} active features and {graph.matrix.nnz:,} edges: "
        f"{time.perf_counter() - start:.0f} s, and {peak:.2f} GB at the peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("scores").add_argument("sets", nargs="+", help="Such as artifacts/saes/clt.")
    parts.add_parser("long").add_argument("book", type=Path)
    arguments = parser.parse_args()
    print(hardware("cpu"))
    if arguments.part == "scores":
        scores(arguments.sets)
    else:
        long(arguments.book)


if __name__ == "__main__":
    main()
