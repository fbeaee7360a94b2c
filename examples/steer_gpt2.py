"""Steers a language model's generation towards a concept, with the features of an SAE.

After `make demo`:

    python examples/steer_gpt2.py sae-demo/artifacts/saes/docs_topk --concept "raise an exception"
"""

import argparse

from sae_pipeline import load_sae


def main() -> None:
    parser = argparse.ArgumentParser(description="Steer a language model with an SAE's features.")
    parser.add_argument("checkpoint", help="the folder of an SAE that was trained on a causal language model")
    parser.add_argument("--concept", default="raise an exception", help="what the text should bring up")
    parser.add_argument("--feature", type=int, help="a feature from the report, in place of the concept")
    parser.add_argument("--prompt", default="When I got home I found")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()

    with load_sae(arguments.checkpoint).attach() as probe:
        print(f"Plain:   {probe.generate(arguments.prompt, arguments.tokens, seed=0)!r}")
        print(probe.steer(arguments.concept if arguments.feature is None else arguments.feature))
        print(f"Steered: {probe.generate(arguments.prompt, arguments.tokens, seed=0)!r}")


if __name__ == "__main__":
    main()
