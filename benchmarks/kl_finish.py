"""What a finish on the model's KL does to the cross-entropy gap, through the pipeline itself."""

import argparse
from pathlib import Path

from benchmarks import measuring, whole_job
from testbed.workbench import Workbench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a folder of .txt files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--site", default="model.layers.9")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384])
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    flags = parser.parse_args()

    bench = Workbench(flags.work.absolute() / "kl-finish")
    harvest = {"dataset": "text", "model": flags.model, "sites": {"resid": flags.site}, "keep_shards": False}
    sae = {"data": "lm/resid", "latents": 2304, "epochs": 2, "eval_items": 32}
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": flags.text.absolute(), "context": 128}},
        "activations": {"lm": harvest | {"max_rows": 1 << 17, "precision": "bfloat16"}},
        "saes": {f"after_{tokens}": sae | ({"kl_tokens": tokens} if tokens else {}) for tokens in [0, *flags.tokens]},
    }
    bench.build("evals", whole_job.on(flags.device, bench))
    print(measuring.hardware(flags.device), "\n")
    print("| Tokens | Cross-entropy gap | KL | FVU |\n" + "|---" * 4 + "|")
    for name in bench.settings["saes"]:
        metrics = bench.manifest(f"evals/{name}")["details"]["metrics"]
        gap = metrics["ce_spliced"] - metrics["ce_clean"]
        print(f"| {name.removeprefix('after_')} | {gap:.4f} | {metrics['kl']:.4f} | {metrics['fvu']:.4f} |")


if __name__ == "__main__":
    main()
