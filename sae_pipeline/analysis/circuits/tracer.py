"""From transcoders and a prompt to a checked graph."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sae_pipeline.analysis.circuits.anatomy import anatomy_of
from sae_pipeline.analysis.circuits.attribution import Attribution
from sae_pipeline.analysis.circuits.edges import Edges
from sae_pipeline.analysis.circuits.frozen import freeze
from sae_pipeline.analysis.circuits.graph import Graph
from sae_pipeline.analysis.circuits.interventions import Change, checked, intervene
from sae_pipeline.analysis.circuits.model import TracedModel
from sae_pipeline.analysis.circuits.shared import shared_circuit
from sae_pipeline.analysis.circuits.transcoders import Transcoders
from sae_pipeline.analysis.inference.inputs import as_prompt, as_token
from sae_pipeline.analysis.inference.stated import stated_provenance
from sae_pipeline.analysis.inference.trained_with import own_model, own_tokenizer
from sae_pipeline.config.activations import Site
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.families import longest_text, transformers_config
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.loading import measuring, wrap_adapter
from sae_pipeline.models.provenance import inputs_of
from sae_pipeline.models.tokens import read_passage, read_token

MOST_TOKENS = 1024
_MOST_LOGITS = 10
_PROBABILITY_COVERED = 0.95
Prompt = str | list[dict[str, Any]]
"""A text, or a chat's turns."""


class Tracer:
    """It loads the model only once a prompt has passed every check that needs none."""

    def __init__(self, saes: Mapping[str, Sae], model: nn.Module | None = None, runtime: Runtime | None = None) -> None:
        name, first = next(iter(saes.items()))
        self._given = model
        self._runtime = runtime or Runtime()
        self._device = str(first.b_dec.device)
        provenance = next(iter(inputs_of(first.metadata).values()), None)
        if provenance is None:  # only its model counts here, so any site will do
            provenance, _ = stated_provenance(Foreign.of(first.metadata), first.width, model, Site(module="any"))
        self._spec = provenance.spec(first.home.project_root)
        if not self._spec.config.is_pretrained or not self._spec.modality.has_tokens:
            raise ConfigError(f"{name} is not for a language model of transformers, and only those can be traced.")
        _check_one_model(saes)
        self._model_name: str = getattr(model, "name_or_path", None) or provenance.model
        config = getattr(model, "config", None) or transformers_config(self._spec.pretrained)
        anatomy_of(config.model_type, self._model_name)
        text_config = config.get_text_config()
        self.transcoders = Transcoders(saes, config.model_type, text_config.num_hidden_layers)
        for own, sae in saes.items():
            if set(sae.wiring.widths) != {text_config.hidden_size}:
                raise ConfigError(f"{own} is {sae.wiring}, and the model has width {text_config.hidden_size}.")
        self._longest = min(MOST_TOKENS, longest_text(config) or MOST_TOKENS)
        self.tokenizer = own_tokenizer(self._spec, model)

    @cached_property
    def model(self) -> TracedModel:
        if self._given is None:
            return TracedModel(own_model(self._spec, self._device, None, "own"), self._model_name)
        if not hasattr(self._given, "lm_head") and not hasattr(self._given, "embed_out"):
            raise ConfigError("The model has no head that predicts tokens. Load it with AutoModelForCausalLM.")
        return TracedModel(measuring(wrap_adapter(self._spec, self._given)), self._model_name)

    def trace(self, prompts: Sequence[Prompt], targets: Sequence[str | int] = ()) -> Graph:
        """One prompt's graph, or the circuit that several share. There may be one target for all, or one for each."""
        if not prompts:
            raise ConfigError("There is no prompt. Give at least one.")
        if len(targets) not in (0, 1, len(prompts)):
            raise ConfigError(
                f"There are {len(targets)} targets for {len(prompts)} prompts. Give one, or one for each."
            )
        every_ids = [self.ids_of(prompt) for prompt in prompts]
        tokens = [as_token(target, self.tokenizer) for target in targets] * (len(prompts) // max(len(targets), 1))
        graphs = (
            checked(self.unchecked_graph(ids, tokens[at] if tokens else None), self.model, self.transcoders)
            for at, ids in enumerate(every_ids)
        )
        if len(prompts) == 1:
            return next(graphs)
        return shared_circuit([graph.prune() for graph in graphs], self._probability_after)

    def ids_of(self, prompt: Prompt) -> list[int]:
        ids: list[int] = as_prompt(prompt, self._spec, self.tokenizer).tolist()
        if len(ids) < 2:
            raise ConfigError("The prompt is empty, or has only the first position, where no feature is traced.")
        if len(ids) > self._longest:
            raise ConfigError(f"The prompt has {len(ids):,} tokens, and up to {self._longest:,} are traced. Cut it.")
        return ids

    @torch.no_grad()
    def unchecked_graph(self, ids: list[int], target: int | None = None) -> Graph:
        """It has no `faithfulness` yet."""
        model = self.model
        transcoders = self.transcoders
        frozen = freeze(model, torch.tensor(ids), transcoders.read_hook)
        probabilities = frozen.logits.softmax(0)
        chosen = _likeliest(probabilities) if target is None else torch.tensor([target])
        edges = Edges(frozen, transcoders)
        attribution = Attribution(
            edges, model.logit_readers(chosen), probabilities[chosen].clamp(min=1e-20).cpu().numpy(), model.name
        )
        attribution.trace_features(self._runtime)

        tokens = read_passage(self.tokenizer, ids)
        names = {token: read_token(self.tokenizer, token) for token in chosen.tolist()}
        nodes, matrix = attribution.nodes_and_matrix(ids, tokens, names, self._labels)
        return Graph(
            model=self._model_name,
            prompt="".join(tokens[len(self._spec.text["prefix"]) :]),
            tokens=tokens,
            token_ids=ids,
            layers=model.layers,
            nodes=nodes,
            matrix=matrix,
            active_features=edges.first_error,
            traced_features=sum(node.kind == "feature" for node in nodes),
            feature_of=transcoders.feature,
        ).scored()

    @cached_property
    def _labels(self) -> list[list[str | None]]:
        return [self.transcoders.labels(layer) for layer in range(self.transcoders.layers)]

    def check_fit(self, tokens: Sequence[int], changes: Sequence[Change], positions: int) -> None:
        """For token ids and changes that no graph has vouched for."""
        transcoders = self.transcoders
        fits = positions <= self._longest and max(tokens) < self.model.config.vocab_size
        for layer, position, feature, _ in changes:
            fits &= layer < transcoders.layers and position < positions and feature < len(self._labels[layer])
        if not fits:
            raise ConfigError("These tokens or features are not the model's. Trace the prompt again.")

    def probabilities(self, ids: Sequence[int], changes: Sequence[Change]) -> Tensor:
        """[2, vocabulary]: of the next token in the real model, before and after the changes."""
        _, logits = intervene(self.model, self.transcoders, ids, [[], changes])
        if not logits.isfinite().all():
            raise ConfigError("The model's output overflows with these codes. Choose a smaller scale.")
        return logits.softmax(1)

    def _probability_after(self, graph: Graph, changes: list[Change]) -> float:
        return float(self.probabilities(graph.token_ids, changes)[1, graph.logits[0].index])


def _likeliest(probabilities: Tensor) -> Tensor:
    values, tokens = probabilities.topk(min(_MOST_LOGITS, len(probabilities)))
    return tokens[: int((values.cumsum(0) < _PROBABILITY_COVERED).sum()) + 1]


def _check_one_model(saes: Mapping[str, Sae]) -> None:
    def model_of(sae: Sae) -> str | None:
        source = next(iter(inputs_of(sae.metadata).values()), None)
        foreign = Foreign.of(sae.metadata)
        if source:
            return source.identity
        return foreign.model if foreign else None

    (first_name, first), *others = saes.items()
    for name in (name for name, sae in others if model_of(sae) != model_of(first)):
        raise ConfigError(f"{first_name} and {name} are for different models. Give transcoders of one model.")
