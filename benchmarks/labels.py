"""The built-in labels of a text SAE: their scores beside shuffled ones, and a sheet for a judge.

The sheet has random features' labels, in random order, each with its strongest examples and nothing else. With
`--before`, another version's labels of the same features are mixed in. The judge writes a JSON object that gives
true or false for each entry's number, and `--verdicts` counts those.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np

from sae_pipeline import open_features
from sae_pipeline.analysis.features import tables
from sae_pipeline.analysis.features.embedder import Embedder
from sae_pipeline.analysis.features.reader import Features
from sae_pipeline.analysis.features.words import excerpt, words_of
from sae_pipeline.analysis.labels.samples import Evidence
from sae_pipeline.analysis.labels.text.labeller import TextLabeller
from sae_pipeline.config.labels import DEFAULT_EMBEDDER
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store.artifact import Artifact

JUDGED = 100
SHUFFLED = 1000
INSTRUCTIONS = """Each entry is a label for one feature of a neural network, and the texts on which that feature is
strongest, with the token that it fires on between << and >>. A label is useful if it tells a researcher, correctly,
what most of these examples have in common, and says nothing that would mislead. It is not useful if it is wrong, is too
vague to tell them from other text, misses the evident pattern, or if the examples have no pattern to tell."""
Versions = dict[str, list[dict[str, object]]]


def one_word_rates(features: Features, versions: Versions) -> str:
    """Where nine of the ten strongest examples are one word."""
    words = {}
    for feature in features:
        ten = [each for each in feature.examples[:10] if each.position >= 0]
        counts = Counter(words_of(each.tokens or [])[each.position].lower() for each in ten)
        for word, count in counts.most_common(1):
            if count >= 9:
                words[feature.number] = word
    rates = {
        name: np.mean(
            [json.dumps(word, ensure_ascii=False) in str(rows[at]["label"]).lower() for at, word in words.items()]
        )
        for name, rows in versions.items()
    }
    return f"{len(words):,} are of one word. Named: " + ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items())


def scores(features: Features, folder: Path) -> str:
    evidence = Evidence(Artifact(folder))
    labeller = TextLabeller(evidence.texts, Embedder(Pretrained(DEFAULT_EMBEDDER, None, "embedder", DEFAULT_EMBEDDER)))
    scored = [each for each in features if each.score is not None]
    sampled = [evidence.of(each.number) for each in np.random.default_rng(0).permutation(scored)[:SHUFFLED]]
    descriptions = [each for each in map(labeller.describe, sampled) if each]
    shuffled = list(map(labeller.judge, descriptions[1:], sampled))
    return (
        f"{len(scored):,} of {len(features):,} scored. AUROC {np.mean([each.score for each in scored]):.3f}, and "
        f"{np.mean([each.reliable for each in scored]):.1%} reliable. Shuffled: "
        f"{np.mean([each.score for each in shuffled]):.3f} and {np.mean([each.reliable for each in shuffled]):.1%}."
    )


def entries(versions: Versions) -> list[tuple[str, int]]:
    """Each entry's version and feature."""
    random = np.random.default_rng(0)
    labelled = [at for at, rows in enumerate(zip(*versions.values(), strict=True)) if all(row["label"] for row in rows)]
    chosen = random.permutation(labelled)[:JUDGED].tolist()
    pairs = [(name, feature) for name in versions for feature in chosen]
    return [pairs[at] for at in random.permutation(len(pairs))]


def sheet(features: Features, versions: Versions) -> str:
    lines = [INSTRUCTIONS]
    for number, (name, feature) in enumerate(entries(versions)):
        lines.append(f"\n{number}. LABEL: {versions[name][feature]['label']}")
        for example in features[feature].examples[:10]:
            before, token, after = excerpt(example.tokens or [], example.position, 9, 4)
            lines.append("   " + json.dumps(f"{before}<<{token}>>{after}" if token else before, ensure_ascii=False))
    return "\n".join(lines)


def tally(versions: Versions, verdicts: dict[str, bool]) -> str:
    counts = Counter(
        (name, bool(versions[name][feature]["reliable"]), verdicts[str(number)])
        for number, (name, feature) in enumerate(entries(versions))
    )
    return "\n".join(
        f"{name}: {counts[name, True, True] + counts[name, False, True]} of {JUDGED} useful. "
        f"Reliable: {counts[name, True, True]} useful, {counts[name, True, False]} not. "
        f"Unreliable: {counts[name, False, True]} useful, {counts[name, False, False]} not."
        for name in versions
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="such as artifacts/features/resid")
    parser.add_argument("--before", type=Path, help="another labels.parquet of the same SAE")
    parser.add_argument("--sheet", type=Path, help="write the judge's sheet here")
    parser.add_argument("--verdicts", type=Path, help="count the judge's answers")
    flags = parser.parse_args()
    features = open_features(flags.features)
    versions = {"now": features.table.select(["label", "reliable"]).to_pylist()}
    if flags.before:
        versions["before"] = tables.read(flags.before).to_pylist()
    if flags.sheet:
        flags.sheet.write_text(sheet(features, versions))
    elif flags.verdicts:
        print(tally(versions, json.loads(flags.verdicts.read_text())))
    else:
        print(one_word_rates(features, versions), scores(features, flags.features), sep="\n")


if __name__ == "__main__":
    main()
