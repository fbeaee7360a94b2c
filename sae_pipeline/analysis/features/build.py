"""Building `features/<name>`."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from torch import Tensor

from sae_pipeline.analysis.details import CrosscoderDetails, FeatureDetails
from sae_pipeline.analysis.evaluation.coding import encode_rows
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.analysis.features.corpus import Corpus
from sae_pipeline.analysis.features.diff import diff_columns, verdicts
from sae_pipeline.analysis.features.firings import Firings
from sae_pipeline.analysis.features.output_score import output_scores
from sae_pipeline.analysis.features.relations import relations
from sae_pipeline.analysis.features.selection import STRONGEST, Samples, Selector
from sae_pipeline.analysis.features.words import excerpt, whole_tokens, words_of
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.draft import Draft

BINS = 24
_STRONG_ROWS = 200
_CONTEXTS_PER_GROUP = 64
_SILENT = {"max": 0.0, "mean": 0.0, "histogram": [], "tokens": [], "words": [], "files": []}


def build_features(
    draft: Draft,
    sae: Sae,
    corpus: Corpus,
    sites: dict[str, TracedRows | None],
    latents: pyarrow.Table,
    other_seeds: Iterable[Tensor],
    runtime: Runtime,
    *,
    runs_model: bool,
) -> None:
    """`sites` are the paired ones. `latents` is the SAE's own table, with each feature's id.

    Output scores are measured only with `runs_model`, since they need the whole model in memory.
    """
    folder = draft.folder
    statistics = []
    related = relations(sae, corpus, list(sites.values()), other_seeds)
    with ExitStack() as stack:
        firings = Firings(sae, corpus, Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder))), runtime)
        neighbours = related["neighbours"].flatten().field("feature").to_numpy().reshape(sae.latents, -1)
        describer = _Describer(corpus, firings, neighbours)
        progress = Progress(runtime.log, "Describing", sae.latents, "features")
        examples = stack.enter_context(tables.writer(folder / schemas.EXAMPLES, schemas.EXAMPLE))
        samples = stack.enter_context(tables.writer(folder / schemas.SAMPLES, schemas.SAMPLE))
        for bucket in firings.buckets():
            statistics.append(pyarrow.Table.from_pylist([describer.add(*each) for each in bucket], schemas.STATISTICS))
            examples.write_table(describer.take_examples())
            samples.write_table(describer.take_samples())
            progress.advance(len(bucket))
    used = np.flatnonzero(describer.is_used).tolist()
    with tables.writer(folder / schemas.CONTEXTS, schemas.CONTEXT) as file:
        for start in range(0, len(used), _CONTEXTS_PER_GROUP):
            contexts = [corpus.describe(each, whole=True) for each in used[start : start + _CONTEXTS_PER_GROUP]]
            file.write_table(pyarrow.Table.from_pylist(contexts, schemas.CONTEXT))

    table = pyarrow.concat_tables(statistics)
    columns = {name: latents[name] for name in ("feature", "id")}
    columns |= {"density": firings.densities, "count": firings.counts, "rows": firings.searched}
    columns |= {name: table[name] for name in table.column_names} | related
    is_scored = (firings.densities > 0) & runs_model
    columns["steers"] = output_scores(sae, corpus, list(sites.values()), is_scored, runtime)
    columns |= {name: latents[name] for name in ("status", "previous", "cosine")}
    if sae.wiring.is_cross_layer:
        columns["layer"] = np.arange(sae.latents, dtype=np.int32) * len(sae.wiring.encoders) // sae.latents
    elif len(sae.wiring.decoders) > 1:
        batches = (coded for part in corpus.main for coded in encode_rows(sae, part.rows, part.indexes))
        columns |= diff_columns(sae, list(sites), corpus.main[0].rows.stats.mean, batches)
        owners = columns["owner"].to_pylist()
        own_features = {site: owners.count(site) for site in sites}
        artefacts = verdicts(pyarrow.table(columns)).count("artefact")
        CrosscoderDetails(own_features=own_features, artefacts=artefacts).add_to(draft.manifest)
    tables.write(pyarrow.table(columns), folder / schemas.FEATURES)
    FeatureDetails(
        latents=sae.latents,
        alive=int((firings.densities > 0).sum()),
        rows=corpus.main_rows,
        rare_rows=int(firings.searched.max()) - corpus.main_rows,
    ).add_to(draft.manifest)
    draft.manifest.work = {"computed": int(firings.searched.max()), "reused": 0}


class _Terms:
    """A token or a word for each row."""

    def __init__(self, rows: int) -> None:
        self.of_row = np.zeros(rows, np.int32)
        self._numbers = {"": 0}
        self._terms: list[str] = []

    def set(self, rows: slice, terms: Iterable[str]) -> None:
        self.of_row[rows] = [self._numbers.setdefault(term, len(self._numbers)) for term in terms]

    def commonest(self, rows: np.ndarray, weights: np.ndarray, most: int) -> list[str]:
        self._terms = self._terms or list(self._numbers)
        numbers, inverse = np.unique(self.of_row[rows], return_inverse=True)
        totals = np.bincount(inverse, weights)
        order = np.argsort(-totals, kind="stable")[:most]
        return [self._terms[each] for each in numbers[order[totals[order] >= 0.03 * totals.max()]].tolist() if each]


class _Describer:
    """Gives each feature's statistics, and collects its examples and samples until they are taken."""

    def __init__(self, corpus: Corpus, firings: Firings, neighbours: np.ndarray) -> None:
        self._corpus = corpus
        is_active = firings.is_active
        self._tokens = _Terms(len(is_active))
        self._words = _Terms(len(is_active))
        active = np.unique(corpus.context_of[is_active]).tolist()
        self._contexts = {number: corpus.describe(number, whole=False) for number in active}
        self.is_used = np.zeros(len(corpus.is_text), bool)
        self._examples: list[tuple[Any, ...]] = []
        self._samples: list[tuple[np.ndarray, ...]] = []
        for number, context in self._contexts.items():
            rows = slice(*corpus.first_rows[number : number + 2])
            positions = corpus.position_of[rows].tolist()
            tokens = context.get("tokens")
            if tokens and min(positions) >= 0:
                for terms, found in ((self._tokens, whole_tokens(tokens)), (self._words, words_of(tokens))):
                    terms.set(rows, [found[at] for at in positions])
            else:
                self._tokens.set(rows, [context["class"] or ""] * len(positions))
        self._selector = Selector(corpus, neighbours, self._words.of_row)
        for bucket in firings.buckets():
            for each in bucket:
                self._selector.lend(*each)

    def add(self, latent: int, rows: np.ndarray, values: np.ndarray) -> dict[str, Any]:
        if not len(rows):
            return _SILENT
        corpus = self._corpus
        top = values.max()
        places, groups, samples = self._selector.select(latent, rows, values)
        contexts = corpus.context_of[rows]
        positions = corpus.position_of[rows]
        paths = []
        spans = (np.searchsorted(contexts, contexts[places], side).tolist() for side in ("left", "right"))
        chosen = (groups, values[places], contexts[places], positions[places])
        for group, value, number, position, start, end in zip(*(each.tolist() for each in chosen), *spans, strict=True):
            context = self._contexts[number]
            if "tokens" in context:
                parts = excerpt(context["tokens"], position)
            else:
                parts = (context.get("prompt", ""), "", "")
            shown = parts[1] or None, "".join(parts) or None, context["path"]
            self._examples.append(
                (latent, group, value, *shown, number, position, positions[start:end], values[start:end])
            )
            paths.append(context["path"])
        self._keep(latent, samples)
        self.is_used[contexts[places]] = True
        strong = np.argsort(-values, kind="stable")[:_STRONG_ROWS]
        return {
            "max": top,
            "mean": values.mean(),
            "histogram": np.bincount(np.minimum(values / top * BINS, BINS - 1).astype(int), minlength=BINS),
            "tokens": self._tokens.commonest(rows[strong], values[strong] ** 2, 8),
            "words": self._words.commonest(rows[strong], values[strong] ** 2, 12),
            "files": list(dict.fromkeys(paths[:STRONGEST])),
        }

    def _keep(self, latent: int, samples: Samples) -> None:
        contexts = self._corpus.context_of[samples.rows]
        positions = self._corpus.position_of[samples.rows]
        self.is_used[contexts] = True
        self._samples.append((np.full(len(contexts), latent), contexts, positions, *samples[1:]))

    def take_examples(self) -> pyarrow.Table:
        columns = list(zip(*self._examples, strict=True))
        self._examples = []
        if columns:
            return pyarrow.table(columns, schema=schemas.EXAMPLE)
        return schemas.EXAMPLE.empty_table()

    def take_samples(self) -> pyarrow.Table:
        columns = [np.concatenate(each) for each in zip(*self._samples, strict=True)]
        self._samples = []
        if columns:
            return pyarrow.table(columns, schema=schemas.SAMPLE)
        return schemas.SAMPLE.empty_table()
