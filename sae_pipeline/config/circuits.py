"""The `circuits` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from sae_pipeline.config.fields import OneOrMany, Section, Text

Verbatim = Annotated[str, Field(min_length=1)]
"""Its spaces count, as they do for a tokenizer."""


class Circuit(Section):
    transcoders: Text
    """A cross-layer transcoder, or the name of those that are one for each layer."""
    prompt: Verbatim | None = None
    """The text whose next token is explained."""
    prompts: Annotated[list[Verbatim], Field(min_length=2)] | None = None
    """In place of `prompt`, the texts whose shared circuit is shown."""
    target: Annotated[list[Verbatim], OneOrMany] = []
    """The token to explain, or one for each prompt. The likeliest tokens when unset."""

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        if bool(self.prompt) == bool(self.prompts):
            raise ValueError("give either `prompt` or `prompts`")
        if len(self.target) not in (0, 1, len(self.every_prompt)):
            raise ValueError("give one `target`, or one for each prompt")
        return self

    @property
    def every_prompt(self) -> list[str]:
        return self.prompts or [str(self.prompt)]
