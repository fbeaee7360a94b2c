"""Steers a language model's generation by clamping one SAE feature.

After `make demo`:

    python examples/steer_gpt2.py sae-demo/artifacts/saes/docs_topk --concept "raise an exception"
"""

import argparse

import torch

from sae_pipeline import Attached, load_sae

NEUTRAL = "It was a quiet day, and we sat in the sun."


def generate(attached: Attached, prompt: str, tokens: int) -> str:
    torch.manual_seed(0)
    ids = attached.token_ids(prompt)
    options = {"max_new_tokens": tokens, "do_sample": True, "pad_token_id": attached.tokenizer.eos_token_id}
    output = attached.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return attached.tokenizer.decode(output[0], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Steer a language model with one SAE feature.")
    parser.add_argument("checkpoint", help="the folder of an SAE that was trained on a causal language model")
    parser.add_argument("--concept", default="raise an exception", help="text whose strongest feature is clamped")
    parser.add_argument("--feature", type=int, help="a feature from the report, in place of the strongest")
    parser.add_argument("--strength", type=float, default=1.5, help="times that strongest activation")
    parser.add_argument("--prompt", default="When I got home I found")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()

    with load_sae(arguments.checkpoint).attach() as attached:
        # Features that also fire on neutral text say little about the concept.
        concept, neutral = attached.codes([f" {arguments.concept}", NEUTRAL]).amax(1)
        strongest = int((concept - neutral).where(concept > 0, -torch.inf).argmax())
        feature = strongest if arguments.feature is None else arguments.feature
        value = arguments.strength * float(concept[strongest])
        print(f"Clamping feature {feature} to {value:.1f}")

        print(f"Plain:   {generate(attached, arguments.prompt, arguments.tokens)!r}")
        attached.clamp(feature, value)
        print(f"Steered: {generate(attached, arguments.prompt, arguments.tokens)!r}")


if __name__ == "__main__":
    main()
