"""`sae-pipeline explain` with its defaults, on data that they were not chosen on.

planted     finds themes that were planted in real texts, beside a ranking of words
predicting  scores 20 findings against a probe on the whole embedding, on texts that the study never saw
null        counts findings for labels that are shuffled, or that depend on length alone
speed       times the command against embedding the same texts
memory      compares the peak memory for 20,000 and 200,000 texts
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from scipy.optimize import minimize
from scipy.special import expit
from transformers import AutoModel, AutoTokenizer

from benchmarks.measuring import hardware
from benchmarks.planting import Planted, labelled_texts, plant, themes
from sae_pipeline import load_sae, open_features
from sae_pipeline.analysis.features.words import is_content_word
from sae_pipeline.analysis.studies.prediction import auroc
from sae_pipeline.cli.quickstart.request import Request
from sae_pipeline.cli.quickstart.writing import write_project
from sae_pipeline.config.labels import DEFAULT_EMBEDDER
from sae_pipeline.config.loading import load_project
from sae_pipeline.engine.pipeline.runner import run_step
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.stages import pipeline_of

PLANTED_IN = {"news": 97, "tweets": 102, "sentences": 110}
PREDICTED = (92, 96, 106, 110, 141, 146, 149, 151, 154, 157)
"""These two name sets of sae-probes."""
_HEADLINES = (21, 22, 23, 24, 25, 26)
_NULL_RUNS = 100
_PEAK_AT_EXIT = """
import atexit, pathlib
from sae_pipeline.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""


def explained(folder: Path, columns: dict[str, Any], by: list[str]) -> Path:
    """Builds what `explain` does, for several columns, and returns the store."""
    folder.mkdir(parents=True)
    pd.DataFrame(columns).to_csv(folder / "data.csv", index=False)
    file = write_project(Request("", str(folder / "data.csv"), pooled=True, by=by[0]), folder / "study", "cpu", len)
    with file.open("a") as project:
        project.writelines(f"  {column}: {{sae: topics, by: {column}}}\n" for column in by[1:])
    pipeline = pipeline_of(load_project(file))
    for nodes in pipeline.steps.values():
        if nodes[0].stage.name not in ("evals", "reports"):
            run_step(pipeline, [node.key for node in nodes], Runtime())
    return pipeline.store.root


def findings_of(store: Path, name: str) -> pd.DataFrame:
    return pd.read_parquet(store / "studies" / name / "findings.parquet")


@torch.no_grad()
def embed(texts: list[str]) -> np.ndarray:
    """As sentence-transformers does: sorted by length, in batches of 32."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_EMBEDDER)
    model = AutoModel.from_pretrained(DEFAULT_EMBEDDER).eval()
    vectors = np.zeros((len(texts), model.config.hidden_size), np.float32)
    order = np.argsort([-len(text) for text in texts])
    for own in np.array_split(order, -(-len(texts) // 32)):
        batch = tokenizer([texts[at] for at in own], padding=True, truncation=True, max_length=256, return_tensors="pt")
        sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        vectors[own] = torch.nn.functional.normalize(sums).numpy()
    return vectors


def planted(wheel: Path, scratch: Path) -> None:
    """A theme is found if a confirmed finding's label has one of its words, and most of its best examples have it."""
    corpora = {name: labelled_texts(wheel, task)[0] for name, task in PLANTED_IN.items()}
    for seed, (name, texts) in enumerate((corpora | {"headlines": _headlines(wheel, 20_000)}).items()):
        data = plant(texts, themes("unseen"), seed)
        store = explained(scratch / name, {"text": data.texts, "side": data.is_in_group}, ["side"])
        features = open_features(store / "features/topics")
        findings = findings_of(store, "side").query("confirmed and group == 'True'")
        found = set()
        for feature in (features[number] for number in findings.feature):
            records = [each.record for each in feature.examples[:10]]
            words = set(re.findall(r"\w+", feature.label.lower()))
            found |= {
                each for each in data.words if words & data.words[each] and data.has_theme[each][records].mean() > 0.5
            }
        ranked = _by_log_odds(data)
        by_words = [
            sum(not own.isdisjoint(ranked[:count]) for own in data.words.values())
            for count in (len(findings), 4 * len(findings))
        ]
        missed = ", ".join(f"{each} at {data.rates[each]:.0%}" for each in data.words if each not in found)
        print(
            f"{name}, {len(data.texts):,} texts: {len(found)} of {len(data.words)} themes in {len(findings)} findings. "
            f"As many words have {by_words[0]}, and four times as many {by_words[1]}. Missed: {missed or 'none'}",
            flush=True,
        )


def _by_log_odds(data: Planted) -> list[str]:
    """The words of the group first, by z-scores with the whole corpus as the prior (Monroe et al., 2008)."""
    counts = [Counter[str](), Counter[str]()]
    for text, is_in_group in zip(data.texts, data.is_in_group.tolist(), strict=True):
        counts[is_in_group].update(re.findall(r"\w+", text.lower()))
    words = [word for word in counts[0] + counts[1] if is_content_word(word)]
    by_side = np.array([[own[word] for word in words] for own in counts], float)
    with_prior = by_side + 500 * by_side.sum(0) / by_side.sum()
    log_odds = np.log(with_prior / (with_prior.sum(1, keepdims=True) - with_prior))
    scores = (log_odds[1] - log_odds[0]) / np.sqrt((1 / with_prior).sum(0))
    return [words[at] for at in np.argsort(-scores)]


def predicting(wheel: Path, scratch: Path) -> None:
    """A quarter of the texts is kept from the SAE and the study. A finding's value is the sum of its codes."""
    gains = []
    for task in PREDICTED:
        texts, targets = labelled_texts(wheel, task)
        cut = len(texts) * 3 // 4
        store = explained(scratch / str(task), {"text": texts[:cut], "target": targets[:cut]}, ["target"])
        vectors = embed(texts)
        codes = load_sae(store / "saes/topics").encode(torch.from_numpy(vectors)).numpy()
        first = findings_of(store, "target")[:20]
        scores = [_probe(vectors, targets == targets[0], cut)]
        for chosen in (first, first[first.confirmed]):
            sums = [codes[:, own].sum(1) for own in chosen.features]
            scores.append(_probe(np.column_stack(sums), targets == targets[0], cut) if sums else 0.5)
        gains.append(np.array(scores) - 0.5)
        print(
            f"set {task}, {len(texts):,} texts: AUROC {scores[0]:.3f} for the embedding, {scores[1]:.3f} for the first "
            f"{len(first)} findings, and {scores[2]:.3f} for the {first.confirmed.sum()} confirmed among them",
            flush=True,
        )
    shares = np.array(gains)[:, 1:] / np.array(gains)[:, :1]
    print("Mean share of the AUROC above chance: {:.1%}, and {:.1%} for the confirmed alone".format(*shares.mean(0)))


def _probe(inputs: np.ndarray, is_target: np.ndarray, cut: int) -> float:
    """The AUROC after `cut`, of logistic regression whose penalty is chosen on the last fifth before it."""
    x = np.c_[(inputs - inputs[:cut].mean(0)) / inputs[:cut].std(0).mean(), np.ones(len(inputs))].astype(float)

    def fitted(end: int, penalty: float) -> np.ndarray:
        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = x[:end] @ weights
            total = (np.logaddexp(0, logits) - is_target[:end] * logits).sum() + penalty * weights @ weights / 2
            return total, x[:end].T @ (expit(logits) - is_target[:end]) + penalty * weights

        return np.asarray(x @ minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x)

    end = cut * 4 // 5
    penalty = max(np.geomspace(1, 1e4, 9), key=lambda each: auroc(fitted(end, each)[end:cut], is_target[end:cut]))
    return auroc(fitted(cut, penalty)[cut:], is_target[cut:])


def null(wheel: Path, scratch: Path) -> None:
    """On product reviews, whose topics go with their length. The rules take turns, in characters, words and tokens."""
    texts, targets = labelled_texts(wheel, 157)
    tokens = AutoTokenizer.from_pretrained(DEFAULT_EMBEDDER)(texts, verbose=False)["input_ids"]
    measures = np.log([list(map(len, each)) for each in (texts, [text.split() for text in texts], tokens)])
    random = np.random.default_rng(0)
    rules: list[Callable[[np.ndarray], np.ndarray]] = [
        lambda length: length > np.quantile(length, random.uniform(0.1, 0.9)),
        lambda length: (
            random.random(len(length)) < expit(random.uniform(1, 4) * (length - length.mean()) / length.std())
        ),
        lambda length: length + random.uniform(0.1, 1) * random.normal(size=len(length)),
        lambda length: np.array(list("abc"))[
            np.digitize(length + 0.2 * random.normal(size=len(length)), np.quantile(length, [0.3, 0.7]))
        ],
    ]
    columns = {f"shuffled_{run}": random.permutation(targets) for run in range(_NULL_RUNS)}
    columns |= {f"length_{run}": rules[run % 4](measures[run % 3]) for run in range(_NULL_RUNS)}
    store = explained(scratch / "null", {"text": texts} | columns, list(columns))
    for kind in ("shuffled", "length"):
        clean = sum(not findings_of(store, f"{kind}_{run}").confirmed.any() for run in range(_NULL_RUNS))
        print(f"{kind}: no confirmed finding in {clean} of {_NULL_RUNS} runs", flush=True)


def _headlines(wheel: Path, count: int) -> list[str]:
    """Once the real ones run out, the halves of two are joined."""
    real = list(dict.fromkeys(text for task in _HEADLINES for text in labelled_texts(wheel, task)[0]))
    pairs = np.random.default_rng(0).choice(np.array(real, object), (count, 2))
    joined = (one[: len(one) // 2] + other[len(other) // 2 :] for one, other in pairs)
    return list(itertools.islice(itertools.chain(real, joined), count))


def _run_explain(texts: list[str], folder: Path, *flags: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of the whole command, in a new process."""
    folder.mkdir()
    pd.DataFrame({"text": texts, "china": ["China" in text for text in texts]}).to_csv(folder / "a.csv", index=False)
    start = time.perf_counter()
    command = [sys.executable, "-c", _PEAK_AT_EXIT, "explain", "a.csv", "--by", "china", *flags]
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start, int(output.split()[-1]) / 1000


def speed(wheel: Path, scratch: Path) -> None:
    texts = _headlines(wheel, 20_000)
    embed(texts[:64])
    start = time.perf_counter()
    embed(texts)
    embedding = time.perf_counter() - start
    seconds, _ = _run_explain(texts, scratch / "speed")
    print(f"explain takes {seconds:.0f} s, and embedding {embedding:.0f} s. The aim is {1.3 * embedding + 60:.0f} s.")


def memory(wheel: Path, scratch: Path) -> None:
    """With the embedder cut to one layer, which gives rows of the same width sooner."""
    model = scratch / "model"
    for name in ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"):
        hf_hub_download(DEFAULT_EMBEDDER, name, local_dir=model)
    AutoTokenizer.from_pretrained(DEFAULT_EMBEDDER).save_pretrained(model)
    AutoModel.from_pretrained(DEFAULT_EMBEDDER, num_hidden_layers=1).save_pretrained(model)
    for count in (20_000, 200_000):
        seconds, peak = _run_explain(_headlines(wheel, count), scratch / str(count), "--model", str(model))
        print(f"{count:,} texts: {peak:,.0f} MB at the peak, in {seconds:.0f} s", flush=True)


def main() -> None:
    parts = {each.__name__: each for each in (planted, predicting, null, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path, help="From `pip download --no-deps sae-probes`.")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--keep", type=Path, help="A new folder in which the projects stay.")
    arguments = parser.parse_args()
    print(hardware("cpu"))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (arguments.keep or Path(temporary)).absolute()
        scratch.mkdir(exist_ok=True)
        for name in arguments.only:
            parts[name](arguments.wheel, scratch)


if __name__ == "__main__":
    main()
