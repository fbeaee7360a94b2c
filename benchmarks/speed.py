"""The training step beside sparsify's and SAELens's, on the same GPT-2 rows, one after the other."""

import argparse
import sys
from pathlib import Path

from benchmarks import measuring, rows

CASES = {
    "topk": {},
    "topk_dead": {"dead": 0.1},
    "batchtopk": {"architecture": "batchtopk"},
    "matryoshka": {"architecture": "matryoshka"},
    "jumprelu": {"architecture": "jumprelu"},
    "relu": {"architecture": "relu"},
    "gated": {"architecture": "gated"},
    "topk_65536": {"latents": 65536},
    "transcoder": {"family": "transcoder"},
    "crosscoder": {"family": "crosscoder", "architecture": "batchtopk"},
}


def _ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _shape(job: measuring.Job) -> tuple[int, str | None]:
    return job["latents"], job.get("family")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--text", type=Path, help="a folder of .txt files, in place of Python's documentation")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    flags = parser.parse_args()
    flags.text = flags.text or rows.python_docs(flags.work)

    def rows_for(case: str) -> Path:
        if "family" in CASES[case]:
            name = "gpt2-mlp-speed"
            site = "h.5.mlp"
        else:
            name = "gpt2-speed"
            site = "h.5"
        return rows.cached(
            flags.work / name, lambda: rows.gpt2_rows(flags.text, flags.model, flags.device, 32768, site)
        ).absolute()

    base = {"task": "speed", "device": flags.device, "repeats": flags.repeats, "dead": 0}
    base["seconds"] = 0 if flags.device == "cuda" else 15
    base |= {"architecture": "topk", "latents": 12288, "k": 32, "batch_size": 4096, "train_rows": 1 << 24}
    jobs = [base | CASES[case] | {"rows": rows_for(case)} for case in flags.cases]
    products = {_shape(job): job | {"task": "product"} for job in jobs}
    limits = dict(
        zip(products, measuring.run_jobs(sys.executable, "benchmarks.ours", [*products.values()]), strict=True)
    )

    print(measuring.hardware(flags.device), "\n")
    print("| Case | Ours, ms | Peer | Peer, ms | Speed-up | Product, ms | Ours / product | Peak GB, ours / peer | L0 |")
    print("|---" * 9 + "|")
    # A CPU's peak memory is the process's, so there each case needs its own.
    size = len(jobs) if flags.device == "cuda" else 1
    for start in range(0, len(jobs), size):
        sides = ((sys.executable, "benchmarks.ours"), (flags.peers, "benchmarks.peers"))
        results = [measuring.run_jobs(*side, jobs[start : start + size]) for side in sides]
        for case, ours, peer in zip(flags.cases[start:], *results, strict=False):
            limit = limits[_shape(ours)]["ms"]
            name = "sparsify" if ours["architecture"] == "topk" else "SAELens"
            name = "plain autograd" if case == "crosscoder" else name
            print(
                f"| {case} | {_ms(ours['ms'])} ({ours['precision']}) | {name} "
                f"| {_ms(peer['ms'])} ({peer['precision']}) "
                f"| {peer['ms'] / ours['ms']:.1f}× | {_ms(limit)} | {ours['ms'] / limit:.2f}× "
                f"| {ours['peak'] / 1e9:.2f} / {peer['peak'] / 1e9:.2f} | {ours['l0']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
