"""How often steered samples bring up a concept, and their perplexity under the unsteered model, beside baselines.

A sample brings a concept up if it has a word that starts as one of those listed here, which `steer` does not see.
"""

import argparse
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import measuring
from sae_pipeline import Attached, load_sae
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.hooks import capture, intercept
from sae_pipeline.models.provenance import inputs_of

CONCEPTS = {
    "ships": r"ships?\b|boat|sail|vessel",
    "the weather": r"weather|rain(s|y|ing|fall)?\b|storm|snow|forecast",
    "elections": r"election|electoral|vot(e|ing)|ballot",
    "medicine": r"medic|doctor|physician|pharma",
    "school": r"school|teacher|student|classroom",
    "movies": r"movie|film|cinema",
    "horses": r"horse|pony|ponies|stallion",
    "wine": r"wine|vineyard|champagne",
    "fear": r"fear|afraid|scared|terrif|frighten",
    "marriage": r"marri|marry|wedding|bride",
    "the police": r"police|cops?\b|detective|arrest",
    "birds": r"bird|eagle|sparrow|pigeon",
    "oil prices": r"oil\b|crude|petrol|gasoline|opec",
    "China": r"china|chinese|beijing",
    "baseball": r"baseball|pitcher|inning|yankees|mlb",
    "outer space": r"space|planet|galax|orbit|nasa",
    "the law": r"laws?\b|legal|lawyer|court|legislat",
    "gardens": r"garden|flower|orchard",
    "natural selection": r"natural selection|evolution|evolv|darwin|species",
    "Sherlock Holmes": r"sherlock|holmes|watson",
}
PROMPTS = ("When I got home", "The first thing that", "She told me that", "It was a long", "I think that the")
PROMPTS += (
    "There is nothing like",
    "He looked at the",
    "After a while they",
    "You should know that",
    "Today I want to",
)
NEW_TOKENS = 30
MEANS_STRENGTHS = (0.8, 1.2, 1.7, 2.4)
"""Multiples of the length of the vector that `steer` adds."""


def prompt_ids(probe: Attached, start: str = "") -> Tensor:
    each = [probe.token_ids(start + prompt)[0] for prompt in PROMPTS]
    return torch.stack([ids[: min(map(len, each))] for ids in each])


def sample(probe: Attached, start: str = "", copies: int = 1) -> Tensor:
    """[copies × prompts, new tokens], by transformers' own sampling."""
    ids = prompt_ids(probe, start).repeat(copies, 1)
    torch.manual_seed(0)
    options = {"do_sample": True, "top_k": 50, "top_p": 1.0, "temperature": 1.0, "pad_token_id": 0}
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return probe.model.generate(ids, attention_mask=torch.ones_like(ids), **options, **lengths)[:, -NEW_TOKENS:]


def judge(probe: Attached, concept: str, new: Tensor) -> tuple[float, float, float]:
    """The share that brings it up, the mean surprise after the bare prompts, and the share of distinct tokens."""
    probe.reset()
    logits = probe.model(torch.cat([prompt_ids(probe), new], 1)).logits[:, -NEW_TOKENS - 1 : -1]
    surprise = float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), new.flatten()))
    found = [bool(re.search(rf"\b({CONCEPTS[concept]})", text, re.I)) for text in probe.tokenizer.batch_decode(new)]
    return float(np.mean(found)), surprise, float(np.mean([len(set(each)) / NEW_TOKENS for each in new.tolist()]))


def mean_row(probe: Attached, texts: list[str]) -> Tensor:
    rows = (capture(probe._adapter, {"site": probe._site}, probe._items(text))["site"][0, 0, 1:] for text in texts)
    return torch.cat(list(rows)).mean(0)


def sample_with_each(probe: Attached, vectors: Tensor) -> tuple[Tensor, ...]:
    def add(signal: Tensor) -> Tensor:
        is_steered = torch.arange(signal.shape[1]) >= (signal.shape[1] > 1)  # all but the first position
        return signal + is_steered[:, None] * vectors.repeat_interleave(len(PROMPTS), 0)[:, None]

    with intercept(probe._adapter.find(probe._site.module), probe._site, add):
        return sample(probe, copies=len(vectors)).split(len(PROMPTS))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="an SAE on a language model's residual stream, in its store")
    parser.add_argument("--no-baselines", action="store_true")
    flags = parser.parse_args()
    probe = load_sae(flags.checkpoint).attach()
    print(measuring.hardware("cpu"), next(iter(inputs_of(probe.sae.metadata).values())).model, flush=True)
    excerpts = list(dict.fromkeys(feature.examples[0].text for feature in probe.features if feature.examples))
    usual_row = mean_row(probe, excerpts[:: len(excerpts) // 64])
    unsteered = sample(probe)
    results = defaultdict(list)
    seconds = []
    for concept, pattern in CONCEPTS.items():
        results["unsteered"].append(judge(probe, concept, unsteered))
        start = time.perf_counter()
        try:
            steering = probe.steer(concept)
        except ConfigError as error:  # it counts as unsteered
            steering = {}
            print(error)
        seconds.append(time.perf_counter() - start)
        results["steer(concept)"].append(judge(probe, concept, sample(probe)))
        print(f"{concept}: {results['steer(concept)'][-1][0]:.0%}", flush=True)
        if flags.no_baselines:
            continue
        results["prompt"].append(judge(probe, concept, sample(probe, f"The following text is about {concept}. ")))
        with suppress(ConfigError):
            probe.steer(probe.features.search(concept, limit=1))
        results["steer(search's first hit)"].append(judge(probe, concept, sample(probe)))
        about = [text for text in excerpts if re.search(rf"\b({pattern})", text, re.I)][:32]
        difference = mean_row(probe, [*about, f"This is about {concept}."]) - usual_row
        if steering:  # or else the last concept's length serves
            length = (torch.tensor(list(steering.values())) @ probe.sae.W_dec[list(steering)]).norm()
        vectors = torch.tensor(MEANS_STRENGTHS)[:, None] * length * difference / difference.norm()
        for strength, new in zip(MEANS_STRENGTHS, sample_with_each(probe, vectors), strict=True):
            results[f"difference of means × {strength}"].append(judge(probe, concept, new))
    for method, rows in results.items():
        found, surprise, distinct = np.mean(rows, 0)
        print(f"{method}: {found:.0%} bring it up, at perplexity {np.exp(surprise):.1f}. {distinct:.0%} distinct.")
    print(f"steer(concept) takes {np.median(seconds):.0f} s, and {seconds[0]:.0f} s the first time.")


if __name__ == "__main__":
    main()
