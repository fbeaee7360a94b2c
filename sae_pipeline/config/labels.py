"""An SAE's `labels`."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from sae_pipeline.config.fields import Count, Positive, Section, Text, Whole

DEFAULT_CLIP = "google/siglip-base-patch16-224"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Labels(Section):
    OUTSIDE_RESULT = frozenset({"api_key_env", "concurrency", "retries", "timeout"})

    generate: bool = True
    """False leaves only people's own labels."""
    model: Text | None = None
    """A chat model that writes and scores them: its name at `url`, or else a hub name or a folder to run here."""
    url: Text | None = None
    """An OpenAI-compatible endpoint, such as `http://localhost:11434/v1`. Examples are sent to it."""
    api_key_env: Text | None = None
    """The environment variable that holds the endpoint's key."""
    concurrency: Annotated[Count, Field(le=256)] = 8
    """Requests at once."""
    retries: Whole = 6
    """Of a request that is throttled or fails."""
    timeout: Positive = 120
    """Seconds for one request."""
    max_features: Count | None = None
    """The chat model labels only so many, with the largest activations. The rest get embedded labels."""
    embedder: Text | Literal[False] | None = None
    """The sentence embedder that names themes and searches by meaning: a hub name or a folder. False uses none."""
    clip: Text | None = None
    """The SigLIP or CLIP model that names pictures' features: the SAE's own model if it is one."""
    vocabulary: Text | Annotated[list[Text], Field(min_length=2)] | None = None
    """Words for pictures' features: a list, or a text file with one per line."""

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url and (urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname):
            raise ValueError("expected an address such as http://localhost:11434/v1")
        if url and (urlsplit(url).username or urlsplit(url).query):
            raise ValueError("a password or a query would be stored; name the key's variable in `api_key_env`")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _is_a_variable(cls, name: str | None) -> str | None:
        if name and not name.isidentifier():
            raise ValueError("expected the name of an environment variable, such as OPENAI_API_KEY, and not the key")
        return name

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        for key, needed in (("url", "model"), ("max_features", "model"), ("api_key_env", "url")):
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"`{key}` needs `{needed}`; add that")
        return self
