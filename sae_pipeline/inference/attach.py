"""An SAE attached to its site in a live model."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from sae_pipeline.datasets.chat.modality import prompt_ids
from sae_pipeline.datasets.text.modality import framed_ids
from sae_pipeline.errors import ConfigError, suggest
from sae_pipeline.identities import Identities
from sae_pipeline.inference.inputs import as_items
from sae_pipeline.models.adapter import Items, ModelAdapter, find_module
from sae_pipeline.models.hooks import capture, edit_signal, first_tensor, intercept, run_checked, to_rows
from sae_pipeline.models.loading import is_diffusion, load_adapter, wrap_adapter
from sae_pipeline.models.positions import eligible, pool
from sae_pipeline.models.provenance import Provenance, provenances
from sae_pipeline.pretrained import Pretrained, vocabulary_digest

Features = int | Iterable[int]
Amount = float | Sequence[float] | Tensor
"""One for all the features, or one for each."""


class Coder(Protocol):
    """What attaching needs of an SAE."""

    latents: int
    metadata: dict[str, Any]
    project_root: Path

    @property
    def b_dec(self) -> Tensor: ...

    def encode(self, x: Tensor) -> Tensor: ...

    def decode(self, codes: Tensor, like: Tensor | None = None) -> Tensor: ...


class Attached:
    """Edits apply to every forward pass of `model` inside the `with` block, at the positions the SAE was trained on."""

    def __init__(
        self, sae: Coder, provenance: Provenance, model: nn.Module | None, dtype: torch.dtype | None = None
    ) -> None:
        self.sae = sae
        self._spec, self._site, self._layout = provenance.spec(sae.project_root), provenance.site, provenance.layout
        self._resize = provenance.resize or ""
        self._given = model
        self._roles: Tensor | None = None
        self._precision = str(dtype).removeprefix("torch.") if dtype else "own"
        if not dtype and model is None and is_diffusion(self._spec):  # its files state no type
            self._precision = provenance.precision
        self.model = self._adapter.module if model is None else model
        """The model that is hooked."""
        self._edits: list[tuple[list[int], Callable[[Tensor], Tensor]]] = []
        self._keeps_error = True
        self._tokens: tuple[Tensor, Tensor, Tensor] | None = None

    @cached_property
    def _adapter(self) -> ModelAdapter:
        if self._given is not None:
            return wrap_adapter(self._spec, self._given)
        spec, otherwise = self._spec, "pass the model to attach()"
        if spec.config.is_pretrained:
            _check_present(spec.pretrained, otherwise)
        on_hub = spec.pretrained.revision is not None
        if not on_hub and Identities.under(spec.root).model(spec.config, spec.where) != spec.identity:
            raise _changed(spec.config.model, otherwise)
        return load_adapter(spec, str(self.sae.b_dec.device), self._precision)

    @cached_property
    def tokenizer(self) -> Any:
        if not self._spec.text:
            raise ConfigError("This SAE was not trained on text, so it has no tokenizer.")
        pretrained, otherwise = self._spec.pretrained_tokenizer(), "set `attached.tokenizer`"
        _check_present(pretrained, otherwise)
        if vocabulary_digest(tokenizer := pretrained.tokenizer()) != self._spec.text["vocabulary"]:
            raise _changed(f"the vocabulary of {pretrained.location}", otherwise)
        return tokenizer

    def token_ids(self, text: str | list[dict[str, Any]]) -> Tensor:
        """[1, length] with one BOS or the tokenizer's template, as in training: ready for `model.generate`.

        An SAE that was trained on chat also takes a list of turns, and then asks for the assistant's if it is due.
        """
        if self._spec.kind == "chat" and isinstance(text, list) and text and isinstance(text[0], Mapping):
            ids = prompt_ids(self.tokenizer, text)
        elif isinstance(text, str):
            ids = framed_ids(self.tokenizer, text)
        else:
            raise ConfigError(f"token_ids takes one string, not {type(text).__name__}. Pad several with `tokenizer`.")
        return torch.tensor(ids[None], dtype=torch.int64, device=self._adapter.device)

    @torch.no_grad()
    def codes(self, inputs: Any) -> Tensor:
        """[items, positions, latents] for texts, token ids, prompts, pictures or their paths, before any edit.

        Positions that the token policy leaves out hold zeros. Diffusion adds a timestep axis after the items.
        """
        with self._unedited():
            return self._apply(self._codes, self._items(inputs))

    @torch.no_grad()
    def run(self, inputs: Any) -> Tensor:
        """The model's output for such inputs, with the edits: logits, hidden states or the predicted noise."""
        return self._apply(self._run, self._items(inputs))

    def _run(self, items: Items) -> Tensor:
        self._roles = items.roles
        try:
            return run_checked(self._adapter, items)
        finally:
            self._roles = None

    def splice(self) -> None:
        """Replaces the signal with its reconstruction, which drops the error term."""
        self._keeps_error = False

    def scale(self, features: Features, factor: Amount) -> None:
        self._add(features, factor, torch.mul)

    def clamp(self, features: Features, value: Amount) -> None:
        """Holds the features at that value, whether or not they fire."""
        self._add(features, value, lambda codes, values: values)

    def ablate(self, features: Features) -> None:
        self.clamp(features, 0.0)

    def reset(self) -> None:
        self._edits, self._keeps_error = [], True

    def _add(self, features: Features, amount: Amount, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        listed: Any = features.tolist() if hasattr(features, "tolist") else features
        numbers = np.ravel(list(listed) if isinstance(listed, Iterable) else listed).tolist()
        if not all(type(number) is int and 0 <= number < self.sae.latents for number in numbers):
            raise ConfigError(f"Features are numbered from 0 to {self.sae.latents - 1}, and {numbers} is not in that.")
        amounts = torch.as_tensor(amount, dtype=self.sae.b_dec.dtype).flatten()
        if len(amounts) not in (1, len(numbers)):
            raise ConfigError(
                f"There are {len(numbers)} features and {len(amounts)} values. Give one, or one for each."
            )
        self._edits.append((numbers, lambda codes: change(codes, amounts.to(codes))))

    @contextmanager
    def _unedited(self) -> Iterator[None]:
        kept = self._edits, self._keeps_error
        self.reset()
        try:
            yield
        finally:
            self._edits, self._keeps_error = kept

    def _apply(self, function: Callable[[Items], Tensor], items: Items) -> Tensor:
        """A model that takes no mask would read the padding, so it gets texts of unequal length one by one."""
        if self._adapter.accepts_padding or items.lengths is None or len(items.lengths.unique()) == 1:
            return function(items)
        results = []
        for at, length in enumerate(items.lengths):
            roles = None if items.roles is None else items.roles[at, None, :length]
            results.append(function(Items(items.inputs[at, None, :length], [items.seeds[at]], length[None], roles))[0])
        return nn.utils.rnn.pad_sequence(results, batch_first=True)

    def _codes(self, items: Items) -> Tensor:
        signal = capture(self._adapter, {"site": self._site}, items)["site"].float().to(self.sae.b_dec.device)
        mask = eligible(self._spec, self._layout, items)[:, None].to(signal.device)
        pooled = self._spec.config.positions == "pooled"
        codes = self.sae.encode(pool(signal, mask)) if pooled else self.sae.encode(signal) * mask[..., None]
        return codes[:, 0] if self._adapter.timesteps[0] < 0 else codes

    def _items(self, inputs: Any) -> Items:
        return as_items(inputs, self._spec, self._resize, lambda: self.tokenizer)

    def _note_tokens(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Under `generate`, a pass sees only the newest tokens, and may be padded on the left."""
        ids = first_tensor((kwargs.get("input_ids"), kwargs.get("inputs_embeds"), args, kwargs))
        if ids is None:
            self._tokens = None
            return
        if ids.is_floating_point():  # embeddings, which count as plain tokens
            ids = torch.full(ids.shape[:2], -1)
        # The cache's keyword differs between models and releases.
        cache = next((each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")), None)
        seen = kwargs.get("attention_mask")
        if not isinstance(seen, Tensor) or seen.ndim != 2:
            seen = ids.new_ones((len(ids), ids.shape[1] + (0 if cache is None else int(cache.get_seq_length()))))
        self._tokens = ids.cpu(), (seen.cumsum(1) - 1)[:, -ids.shape[1] :].cpu(), seen[:, -ids.shape[1] :].bool().cpu()

    def _mask(self, rows: Tensor) -> Tensor:
        count, positions, _ = rows.shape
        if not self._spec.modality.has_tokens or self._layout.positions:
            layout = dataclasses.replace(self._layout, positions=positions)
            return eligible(self._spec, layout, Items(None, [0] * count))
        if self._tokens is None:
            return torch.ones((count, positions), dtype=torch.bool)
        ids, position, real = self._tokens
        return eligible(
            self._spec, self._layout, Items(ids, [0] * len(ids), position.amax(1) + 1, self._roles), position, real
        )

    def _handle(self, signal: Tensor) -> Tensor | None:
        if self._keeps_error and not self._edits:
            return None
        mask = self._mask(to_rows(signal, self._site))
        return edit_signal(signal, self._site, mask, self._spec.config.positions == "pooled", self._edit)

    def _edit(self, rows: Tensor) -> Tensor:
        x = rows.to(self.sae.b_dec.device)
        codes = self.sae.encode(x)
        edited = codes.clone()
        for features, change in self._edits:
            edited[:, features] = change(edited[:, features])
        rebuilt = self.sae.decode(edited, like=x)
        return (x + (rebuilt - self.sae.decode(codes, like=x)) if self._keeps_error else rebuilt).to(rows.device)


def _check_present(pretrained: Pretrained, otherwise: str) -> None:
    if pretrained.revision is None and not Path(pretrained.location).is_dir():
        raise ConfigError(
            f"This SAE was trained with {pretrained.location}, which is gone. Restore it, or {otherwise}."
        )


def _changed(name: str, otherwise: str) -> ConfigError:
    return ConfigError(f"This SAE was trained with {name}, which has changed since. Train it again, or {otherwise}.")


@contextmanager
def attach(
    sae: Coder, model: nn.Module | None = None, source: str | None = None, dtype: torch.dtype | None = None
) -> Iterator[Attached]:
    if model is not None and not isinstance(model, nn.Module):
        raise ConfigError(
            f"attach() takes a loaded nn.Module, not {type(model).__name__}. Load the model, or pass none."
        )
    sources = provenances(sae.metadata)
    if not sources:
        raise ConfigError("This SAE records no model: its rows were imported, or another library trained it.")
    if source is None and len(sources) == 1:
        (source,) = sources
    if source not in sources:
        raise ConfigError(f"Name the site to attach to with `source`. {suggest(source or '', sources)}")
    attached = Attached(sae, sources[source], model, dtype)
    model, site = attached.model, attached._site
    prefix = getattr(model, "base_model_prefix", "unet")
    with ExitStack() as hooks:
        if attached._spec.modality.has_tokens:
            tower = getattr(model, "text_model", None) or getattr(model, "base_model", model)
            if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
                tower = model.get_encoder()  # type: ignore[operator]
            hooks.enter_context(tower.register_forward_pre_hook(attached._note_tokens, with_kwargs=True))
        module = find_module(model, site.module, prefix, "The SAE's site: the model")
        hooks.enter_context(intercept(module, site, attached._handle))
        yield attached
