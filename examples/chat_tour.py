"""Finds a feature by a phrase, sees which features drive a prediction, and steers a chat model.

    sae-pipeline train HuggingFaceTB/SmolLM2-135M-Instruct TEXTS --layers 12 --out sae-chat
    python examples/chat_tour.py sae-chat/artifacts/saes/resid --phrase whale

Each step also works in a notebook, where features and `top` draw themselves.
"""

import argparse

import torch

from sae_pipeline import load_sae

parser = argparse.ArgumentParser(description="A tour of an SAE on a chat model.")
parser.add_argument("checkpoint", help="an SAE in a project's store, with its features built")
parser.add_argument("--phrase", default="whale", help="a word of the text that it was trained on")
parser.add_argument("--strength", type=float, default=0.8, help="times the feature's largest activation")
arguments = parser.parse_args()
probe = load_sae(arguments.checkpoint).attach()

# 1. Find a feature by a phrase.
found = probe.features.search(arguments.phrase, limit=5)
if not found:
    raise SystemExit(f"No feature matches {arguments.phrase!r}. Give another --phrase.")
feature = found[0]
print(found, feature, probe.top(f"We saw the {arguments.phrase}", k=2), sep="\n\n")

# 2. See which features drive a prediction.
prompt = "The captain gave orders, and the crew obeyed"
effects = probe.attribute(prompt, " him", versus=" her", exact=16).sum(0)
print(f"\nWhat favours ' him' over ' her' after {prompt!r}:")
for number in effects.topk(3).indices.tolist():
    print(f"{effects[number]:+.2f}  #{number} {probe.features[number].label}")


# 3. Steer the chat model.
def reply(question: str) -> str:
    ids = probe.token_ids([{"role": "user", "content": question}])
    tokens = probe.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, do_sample=False)
    return probe.tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


question = "What did you see today?"
print(f"\nPlain:   {reply(question)!r}")
probe.steer(feature, arguments.strength * feature.max)
print(f"Steered: {reply(question)!r}")
probe.detach()
