"""An SAE attached to its site in a live model."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sae_pipeline.analysis.inference.attribution import Attribution
from sae_pipeline.analysis.inference.edits import Amount, Edit, Features, Positions, as_numbers, as_positions
from sae_pipeline.analysis.inference.effects import Effects
from sae_pipeline.analysis.inference.encoder import Encoder, check_width
from sae_pipeline.analysis.inference.generation import Sampler
from sae_pipeline.analysis.inference.heads import Heads
from sae_pipeline.analysis.inference.inputs import as_items, as_prompt, each_item
from sae_pipeline.analysis.inference.passes import Pass, text_tower
from sae_pipeline.analysis.inference.steering.result import Steering
from sae_pipeline.analysis.inference.steering.steerer import Steerer
from sae_pipeline.analysis.inference.top import Top
from sae_pipeline.analysis.inference.trained_with import own_model, own_tokenizer
from sae_pipeline.config import user_code
from sae_pipeline.config.activations import Site
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.hub.id_tokenizer import knows_only_ids
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec, find_module
from sae_pipeline.models.hooks import edit_signal, intercept, masked_rows, run_checked, to_rows
from sae_pipeline.models.loading import is_diffusion, measuring, wrap_adapter
from sae_pipeline.models.positions import eligible
from sae_pipeline.models.provenance import Provenance
from sae_pipeline.models.tokens import read_passage

_attached: "WeakKeyDictionary[Attached, None]" = WeakKeyDictionary()
"""All that are attached to some model, in order. Their hooks keep them alive for as long as that model lives."""


class Attached:
    """Edits apply to every forward pass of `model` until it is detached, at the positions the SAE was trained on."""

    def __init__(
        self,
        sae: Sae,
        provenance: Provenance,
        model: nn.Module | None,
        dtype: torch.dtype | None = None,
        target: Site | None = None,
    ) -> None:
        """A transcoder reads at its own site, and edits at `target`."""
        self.sae = sae
        self._spec = provenance.spec(sae.home.project_root)
        self._site = provenance.site
        self._layout = provenance.layout
        self._target = target
        self._edited = target or provenance.site
        self._input: Tensor | None = None
        """A transcoder's, from this forward pass."""
        self._resize = provenance.resize or ""
        self._given = model
        self._asked_precision = str(dtype).removeprefix("torch.") if dtype else None
        self._trained_precision = provenance.precision
        self.model = self._adapter.module if model is None else model
        """The model that is hooked."""
        self._edits: list[Edit] = []
        self._pass = Pass(self._spec, self._layout)
        self._hooks = ExitStack()
        self._unmatched: set[int] = set()

    def __enter__(self) -> Self:
        if self not in self._on_this_model:
            prefix = getattr(self.model, "base_model_prefix", "unet")
            read, edited = (
                find_module(self.model, site.module, prefix, "The SAE's site: the model")
                for site in (self._site, self._edited)
            )
            if self._spec.modality.has_tokens:
                self._hooks.enter_context(
                    text_tower(self.model).register_forward_pre_hook(self._note, with_kwargs=True)
                )
            if self._target:
                self._hooks.enter_context(intercept(read, self._site, self._keep_input))
            self._hooks.enter_context(intercept(edited, self._edited, self._handle))
            _attached[self] = None
            self._hooks.callback(_attached.pop, self)
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        state = "attached to" if self in self._on_this_model else "detached from"
        family = "Transcoder" if self._target else "SAE"
        return (
            f"<{family} of {self.sae.latents:,} latents, {state} {self._edited.module}, with {len(self._edits)} edits>"
        )

    def detach(self, everything: bool = False) -> None:
        """Takes its hooks off the model, or those of every SAE that is attached to it."""
        for each in self._on_this_model if everything else [self]:
            each._hooks.close()

    @property
    def _on_this_model(self) -> list["Attached"]:
        return [each for each in list(_attached) if each.model is self.model]

    @property
    def is_edited_by_another(self) -> bool:
        """Whether another SAE on this model has edits at the same site."""
        others = (each for each in self._on_this_model if each is not self)
        return any(each._edits and each._edited == self._edited for each in others)

    @cached_property
    def features(self) -> Any:
        """As `open_features` gives them, or None unless the SAE came from a store that has them."""
        return self.sae.home.features()

    @cached_property
    def _adapter(self) -> ModelAdapter:
        if self._given is not None:
            return measuring(wrap_adapter(self._spec, self._given))
        user_code.check_named(self._spec.config.model, self.sae.home.named_code, "This SAE's model")
        # The files of a diffusers model state no type.
        smaller = self._trained_precision if is_diffusion(self._spec) else "own"
        return own_model(self._spec, str(self.sae.b_dec.device), self._asked_precision, smaller)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._adapter, self.sae, self._site, self._layout)

    @cached_property
    def _heads(self) -> Heads:
        return Heads(self._adapter, self.can_generate)

    @cached_property
    def _steerer(self) -> Steerer:
        if not self.can_choose_steering:
            raise ConfigError(
                "`steer` chooses for itself only with an SAE on the single tokens of a model that writes text. "
                "Give the features and their amount, as in `steer(123, 8.0)`."
            )
        return Steerer(self._adapter, self.sae, self._edited, self.tokenizer, self.features, self._only_steered)

    @contextmanager
    def _only_steered(self, amounts: Mapping[int, float]) -> Iterator[None]:
        with self._unedited():
            self._add(list(amounts), list(amounts.values()), torch.add, None)
            yield

    @cached_property
    def can_generate(self) -> bool:
        """Whether the model predicts the next token."""
        if self._spec.modality.has_tokens and not self._spec.config.is_pretrained:
            with torch.no_grad(), self._unedited():  # the user's own model shows that only by its output
                run_checked(self._adapter, Items.of(self._spec, [self._spec.modality.made_up_item(self._spec)], [0]))
        return self._adapter.predicts_tokens

    @property
    def can_choose_steering(self) -> bool:
        """Whether `steer` works without an amount."""
        is_on_tokens = self._spec.config.positions not in ("class", "pooled")
        return self.can_generate and is_on_tokens and not knows_only_ids(self.tokenizer)

    @property
    def can_attribute(self) -> bool:
        """Whether the model predicts the next token, a masked token or a class."""
        return self._heads.has_any

    @property
    def longest_input(self) -> int | None:
        """The most tokens that the model takes at once, if it says."""
        return self._adapter.longest

    @cached_property
    def tokenizer(self) -> Any:
        return own_tokenizer(self._spec, self._given)

    def token_ids(self, text: str | list[dict[str, Any]]) -> Tensor:
        """[1, length] with one BOS or the tokenizer's template, as in training: ready for `model.generate`.

        It also takes a chat's turns, and then asks for the assistant's if it is due.
        """
        ids = as_prompt(text, self._spec, self.tokenizer)
        return torch.tensor(ids[None], dtype=torch.int64, device=self._adapter.device)

    @torch.no_grad()
    def codes(self, inputs: Any) -> Tensor:
        """[items, positions, latents] for texts, chats, token ids, prompts, pictures or their paths, before any edit.

        It takes a list or a pandas Series of them, and texts of any length.
        Positions that the token policy leaves out hold zeros. Diffusion adds a timestep axis after the items.
        """
        with self._unedited():
            return self._encoder.codes(*self._each_item(inputs))

    @torch.no_grad()
    def largest_codes(self, inputs: Any) -> Tensor:
        """[items, latents]: the largest code of each feature anywhere in each input, before any edit."""
        with self._unedited():
            return self._encoder.largest(*self._each_item(inputs))

    @torch.no_grad()
    def top(self, text: Any, k: int = 5) -> Top:
        """The k strongest features on each token of one text or chat, or each patch of a picture, before any edit."""
        return Top.of(*self.codes_by_position(text), k, self.features)

    @torch.no_grad()
    def codes_by_position(self, text: Any) -> tuple[Tensor, list[str] | None]:
        """[positions, latents] for one input, at their largest over any timesteps; and its tokens, if it has them."""
        items = self._one(text, "top")
        codes = self.codes(text)[0]
        codes = codes.amax(0) if codes.ndim == 3 else codes
        return codes, self._tokens(items, len(codes))

    @torch.no_grad()
    def attribute(
        self, text: Any, target: str | int | None = None, *, versus: str | int | None = None, exact: int = 32
    ) -> Effects:
        """[positions, latents]: how much each code adds to the logit of `target`, before any edit.

        The target is the next token, the masked token or a class, and by default the one that the model predicts.
        The effect is the code times its gradient, but the `exact` largest are measured by ablating each alone.
        With `versus`, it is the effect on the gap between the two logits. The result prints as a ranked table.
        """
        items = self._one(text, "attribute", asks=True)
        readout = self._heads.readout(items, lambda: self.tokenizer)
        mask = eligible(self._spec, self._layout, items)[0]
        with self._unedited():
            job = Attribution(readout, self._edited, items, target, versus, mask, self._spec)
            codes = self._encoder.of_batch(items)[0]
            effects, measured = job.effects(self.sae, codes, exact)
        if job.question.caveat:
            warnings.warn(job.question.caveat, stacklevel=3)
        return Effects.of(effects, codes, measured, job.question, self._tokens(items, len(codes)), self.features)

    def _tokens(self, items: Items, positions: int) -> list[str] | None:
        """None unless each position is a token."""
        if not self._spec.modality.has_tokens or positions != items.inputs.shape[1]:
            return None
        return read_passage(self.tokenizer, items.inputs[0].tolist())

    def generate(
        self,
        prompt: str | list[dict[str, Any]],
        max_new_tokens: int = 30,
        seed: int | None = None,
        temperature: float = 1.0,
    ) -> str:
        """The text that the model writes after a text or a chat, with the edits. Temperature 0 takes the likeliest."""
        return "".join(self.stream(prompt, max_new_tokens, seed, temperature))

    def stream(
        self,
        prompt: str | list[dict[str, Any]],
        max_new_tokens: int = 30,
        seed: int | None = None,
        temperature: float = 1.0,
    ) -> Iterator[str]:
        """As `generate`, a token at a time. Each token is drawn with the edits that there are when it is asked for."""
        if not self.can_generate:
            raise ConfigError(f"{self._spec.config.model} does not predict the next token. Use `run` for its output.")
        sampler = Sampler(self._adapter, self.token_ids(prompt), seed, temperature)
        return sampler.pieces(self.tokenizer, max_new_tokens)

    @torch.no_grad()
    def run(self, inputs: Any) -> Tensor:
        """The model's output for such inputs, with the edits: logits, hidden states or the predicted noise."""
        items = self._items(inputs)
        for each in self._on_this_model:
            each._unmatched = {at for at, edit in enumerate(each._edits) if edit.positions is not None}
        output = self._apply(self._run, items)
        for each in self._on_this_model:
            for at in each._unmatched:
                message = f"The input has no position {each._edits[at].positions}, so that edit had no effect."
                warnings.warn(message, stacklevel=3)
        return output

    def _run(self, items: Items) -> Tensor:
        for each in self._on_this_model:
            each._pass.items = items
        try:
            return run_checked(self._adapter, items)
        finally:
            for each in self._on_this_model:
                each._pass.items = None

    def splice(self, positions: Positions = None) -> None:
        """Replaces the signal (a transcoder's target) with its reconstruction, which drops the error term."""
        self._append([], None, positions)

    def scale(self, features: Features, factor: Amount, positions: Positions = None) -> None:
        self._add(features, factor, torch.mul, positions)

    def clamp(self, features: Features, value: Amount, positions: Positions = None) -> None:
        """Holds the features at that value, whether or not they fire."""
        self._add(features, value, lambda codes, values: values, positions)

    def steer(self, features: Features | str, amount: Amount | None = None, positions: Positions = None) -> Steering:
        """Adds so many times each feature's decoder row, as if its code were that much larger.

        With no amount, it steers as hard as leaves the text fluent. Given a concept, it picks the features too.
        It returns the features' numbers with their amounts.
        """
        self._check_attached()
        check = None
        if amount is None:
            with self._unedited(), torch.inference_mode(False), torch.no_grad():
                if isinstance(features, str):
                    amounts, check = self._steerer.for_concept(features)
                else:
                    amounts, check = self._steerer.for_features(as_numbers(features, self.sae.latents))
            features = list(amounts)
            amount = list(amounts.values())
        elif isinstance(features, str):
            raise ConfigError(f"steer({features!r}) chooses the amounts itself. Remove the amount.")
        numbers = as_numbers(features, self.sae.latents)
        self._add(numbers, amount, torch.add, positions)
        each_amount = torch.as_tensor(amount).flatten().expand(len(numbers)).tolist()
        return Steering(dict(zip(numbers, each_amount, strict=True)), self.features, check)

    def ablate(self, features: Features, positions: Positions = None) -> None:
        self.clamp(features, 0.0, positions)

    def reset(self) -> None:
        self._edits = []

    def _add(
        self, features: Features, amount: Amount, change: Callable[[Tensor, Tensor], Tensor], positions: Positions
    ) -> None:
        numbers = as_numbers(features, self.sae.latents)
        amounts = torch.as_tensor(amount, dtype=self.sae.b_dec.dtype).flatten()
        if len(amounts) not in (1, len(numbers)):
            raise ConfigError(
                f"There are {len(numbers)} features and {len(amounts)} values. Give one, or one for each."
            )
        self._append(numbers, lambda codes: change(codes, amounts.to(codes)), positions)

    def _append(self, numbers: list[int], change: Callable[[Tensor], Tensor] | None, positions: Positions) -> None:
        self._check_attached()
        if positions is not None and self._spec.config.positions == "pooled":
            raise ConfigError("This SAE sees one pooled vector for each input. Remove `positions`.")
        self._edits.append(Edit(numbers, change, as_positions(positions)))

    def _check_attached(self) -> None:
        if self not in self._on_this_model:
            raise ConfigError("This SAE is detached, so an edit would do nothing. Attach it again, without `with`.")

    @contextmanager
    def _unedited(self) -> Iterator[None]:
        kept = self._edits
        self._edits = []
        try:
            yield
        finally:
            self._edits = kept

    def _apply(self, function: Callable[[Items], Tensor], items: Items) -> Tensor:
        """A model that takes no mask would read the padding, so it gets texts of unequal length one by one."""
        if self._adapter.accepts_padding or items.lengths is None or len(items.lengths.unique()) == 1:
            return function(items)
        results = []
        for at, length in enumerate(items.lengths):
            roles = None if items.roles is None else items.roles[at, None, :length]
            results.append(function(Items(items.inputs[at, None, :length], [items.seeds[at]], length[None], roles))[0])
        return nn.utils.rnn.pad_sequence(results, batch_first=True)

    def _each_item(self, inputs: Any) -> tuple[ModelSpec, list[Any]]:
        return each_item(inputs, self._spec, self._resize, lambda: self.tokenizer)

    def _items(self, inputs: Any) -> Items:
        return as_items(inputs, self._spec, self._resize, lambda: self.tokenizer)

    def _one(self, given: Any, method: str, asks: bool = False) -> Items:
        items = as_items(given, self._spec, self._resize, lambda: self.tokenizer, asks)
        if len(items) > 1:
            raise ConfigError(f"{method} takes one input, and this is {len(items)}. Call it for each.")
        return items

    def _note(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._edits:
            self._pass.note(args, kwargs)

    def _handle(self, signal: Tensor) -> Tensor | None:
        if not self._edits:
            return None
        rows = to_rows(signal, self._edited)
        check_width(rows, self._edited, len(self.sae.b_dec))
        places = self._pass.places(*rows.shape[:2])
        pooled = self._spec.config.positions == "pooled"
        masks = torch.stack([edit.mask(places) for edit in self._edits])
        self._unmatched -= set(masks.flatten(1).any(1).nonzero()[:, 0].tolist())
        anywhere = masks.any(0)
        own = masks.any(2) if pooled else masks[:, anywhere]
        x = masked_rows(self._take_input(), self._site, anywhere, self._spec) if self._target else None
        return edit_signal(signal, self._edited, anywhere, self._spec, lambda rows: self._edit(rows, x, own))

    def _keep_input(self, signal: Tensor) -> None:
        if self._edits:
            check_width(to_rows(signal, self._site), self._site, self.sae.width)
            self._input = signal.clone()  # later layers may work in place

    def _take_input(self) -> Tensor:
        signal = self._input
        self._input = None
        if signal is None:
            raise ConfigError(
                f"The model reaches {self._edited.module} before {self._site.module}, which this transcoder reads, so "
                "it cannot be edited. `codes` and `top` still work."
            )
        return signal

    def _edit(self, rows: Tensor, inputs: Tensor | None, masks: Tensor) -> Tensor:
        """`inputs` are a transcoder's, and `masks` is [edits, rows]."""
        y = rows.to(self.sae.b_dec.device)
        x = y if inputs is None else inputs.to(y.device)
        codes = self.sae.encode(x)
        edited = codes.clone()
        is_spliced = torch.zeros((len(x), 1), dtype=torch.bool, device=x.device)
        for (features, change, _), mask in zip(self._edits, masks.to(x.device)[..., None], strict=True):
            if change:
                edited[:, features] = torch.where(mask, change(edited[:, features]), edited[:, features])
            else:
                is_spliced |= mask
        rebuilt = self.sae.decode(edited, like=x)
        return torch.where(is_spliced, rebuilt, y + (rebuilt - self.sae.decode(codes, like=x))).to(rows.device)
