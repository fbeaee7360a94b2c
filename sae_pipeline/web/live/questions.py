"""What the page may ask. Each question holds all that its answer depends on, so the server keeps nothing of a tab."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StringConstraints, model_validator

MOST_CHARACTERS = 10_000
MOST_TOKENS = 512
MOST_NEW_TOKENS = 200
MOST_STEERED = 64
Short = Annotated[str, StringConstraints(max_length=500)]


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid")

    stamp: str
    """Of the report that the page shows. Its feature numbers mean nothing in another version."""


class Search(Question):
    query: Short


class Naming(Question):
    feature: Annotated[int, Field(ge=0)]
    label: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=r"^\P{Cc}*$")]


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class Input(Question):
    """One of a text, a chat and a picture."""

    text: str | None = None
    chat: Annotated[list[Turn], Field(min_length=1, max_length=100)] | None = None
    picture: str | None = None
    """A file's bytes, in Base64."""

    @model_validator(mode="after")
    def _is_one_short_input(self) -> Self:
        if sum(each is not None for each in (self.text, self.chat, self.picture)) != 1:
            raise ValueError("give one of `text`, `chat` and `picture`")
        length = len(self.text or "") + sum(len(turn.content) for turn in self.chat or ())
        if length > MOST_CHARACTERS:
            raise ValueError(f"the text has {length:,} characters, and the limit is {MOST_CHARACTERS:,}; shorten it")
        return self


class Attribute(Input):
    target: Short | None = None


class Generate(Input):
    steering: Annotated[dict[int, FiniteFloat], Field(max_length=MOST_STEERED)] = {}
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    new_tokens: Annotated[int, Field(ge=1, le=MOST_NEW_TOKENS)] = 40


class Steer(Question):
    wanted: int | Annotated[Short, StringConstraints(strip_whitespace=True, min_length=1)]
    """A feature's number, or a concept."""
