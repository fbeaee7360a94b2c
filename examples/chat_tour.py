"""Finds a feature by a phrase, sees which features drive a prediction, and steers a chat model.

    sae-pipeline train HuggingFaceTB/SmolLM2-135M-Instruct TEXTS --layers 12 --out sae-chat
    python examples/chat_tour.py sae-chat/artifacts/saes/resid --phrase whale

Each step also works in a notebook, where features and `top` draw themselves.
"""

import argparse

from sae_pipeline import load_sae

parser = argparse.ArgumentParser(description="A tour of an SAE on a chat model.")
parser.add_argument("checkpoint", help="an SAE in a project's store, with its features built")
parser.add_argument("--phrase", default="whale", help="a word of the text that it was trained on")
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
print(f"\nAfter {prompt!r}:", probe.attribute(prompt, " him", versus=" her", exact=16), sep="\n")

# 3. Steer the chat model.
chat = [{"role": "user", "content": "What did you see today?"}]
print(f"\nPlain:   {probe.generate(chat, seed=0)!r}")
print(probe.steer(feature))
print(f"Steered: {probe.generate(chat, seed=0)!r}")
probe.detach()
