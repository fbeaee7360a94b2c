"""What a model predicts: the next token, a masked token or a class. Harvesting loads an encoder without its head."""

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from sae_pipeline.analysis.inference.inputs import as_token
from sae_pipeline.errors import ConfigError, suggest
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import run_checked
from sae_pipeline.models.loading import is_diffusion
from sae_pipeline.models.tokens import read_token

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification")
_MASKED_MODELS = ("ForMaskedLM",)


@dataclass(frozen=True)
class Readout:
    """The logits of one prediction."""

    adapter: ModelAdapter
    position: int | None
    """Where in the output they stand. None for a classifier, which has one set of logits."""
    number_of: Callable[[str | int], int]
    name_of: Callable[[int], str]
    most_per_batch: int = 32

    def logits(self, items: Items) -> Tensor:
        """[items, tokens or classes]"""
        output = run_checked(self.adapter, items)
        return (output if self.position is None else output[:, self.position]).float()


class Heads:
    def __init__(self, adapter: ModelAdapter, predicts_tokens: bool) -> None:
        self._adapter = adapter
        self._predicts_tokens = predicts_tokens
        self._model: Any = adapter.module
        self._name = adapter.spec.config.model

    @cached_property
    def _class_name(self) -> str:
        """Of the model with a classifier's or a masked model's head, or else empty."""
        spec = self._adapter.spec
        if not spec.config.is_pretrained or is_diffusion(spec):
            return ""
        if getattr(self._model.config, "is_encoder_decoder", False):
            return ""
        names = [type(self._model).__name__, *(self._model.config.architectures or ())]
        return next((name for name in names if name.endswith(_CLASSIFIERS + _MASKED_MODELS)), "")

    @property
    def has_any(self) -> bool:
        return self._predicts_tokens or bool(self._class_name)

    @cached_property
    def _with_head(self) -> ModelAdapter:
        """The head is put on the very body that is hooked."""
        import transformers

        if type(self._model).__name__ == self._class_name:
            return self._adapter
        loader = getattr(transformers, self._class_name)
        options = {"dtype": self._adapter.dtype, "trust_remote_code": False, "output_loading_info": True}
        whole, report = self._adapter.spec.pretrained.load(loader, **options)
        if report["missing_keys"]:
            raise ConfigError(
                f"{self._name} lacks the weights {min(report['missing_keys'])} of its head. Restore them."
            )
        body = self._model.base_model
        if whole.base_model is whole or not whole.base_model.state_dict().keys() <= body.state_dict().keys():
            raise ConfigError(
                f"The head of {self._name} cannot be put on the model that is attached. "
                f"Load it with {self._class_name}, and pass that to attach()."
            )
        setattr(whole, whole.base_model_prefix, None)
        whole.to(self._adapter.device).eval()
        setattr(whole, whole.base_model_prefix, body)
        adapter = copy.copy(self._adapter)
        adapter.module = whole
        return adapter

    def readout(self, items: Items, tokenizer: Callable[[], Any]) -> Readout:
        if not self.has_any:
            raise ConfigError(
                f"attribute needs a language model, a masked one or a classifier, and {self._name} is none of these. "
                "Use `ablate` and `run`."
            )
        if self._class_name.endswith(_CLASSIFIERS):
            classes = self._model.config.id2label
            readout = Readout(self._with_head, None, partial(_class_number, classes), classes.__getitem__)
            # A decoder finds each text's last token by its padding, and refuses a batch if it has no such token.
            return replace(readout, most_per_batch=1) if self._predicts_tokens else readout
        number_of = partial(as_token, tokenizer=tokenizer())
        name_of = partial(read_token, tokenizer())
        if not self._class_name:
            if self._adapter.spec.config.is_pretrained and self._model.get_output_embeddings() is None:
                raise ConfigError("This model has no language-model head. Load it with AutoModelForCausalLM.")
            return Readout(self._adapter, -1, number_of, name_of)
        masked = (items.inputs[0] == tokenizer().mask_token_id).nonzero()[:, 0].tolist()
        if len(masked) != 1:
            mask = tokenizer().mask_token
            raise ConfigError(
                f"{self._name} predicts a masked token, and the text has {len(masked)}. Write {mask} once."
            )
        return Readout(self._with_head, masked[0], number_of, name_of)


def _class_number(classes: dict[int, str], given: str | int) -> int:
    if not isinstance(given, str):
        if operator.index(given) not in classes:
            raise ConfigError(f"Classes are numbered from 0 to {len(classes) - 1}, and {given} is not in that.")
        return int(given)
    exact = [number for number, name in classes.items() if name == given]
    in_any_case = [number for number, name in classes.items() if name.lower() == given.strip().lower()]
    if not in_any_case:
        raise ConfigError(f"The model has no class {given!r}. {suggest(given, classes.values())}")
    return (exact or in_any_case)[0]
