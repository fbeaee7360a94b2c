"""A chat model behind an OpenAI-compatible endpoint."""

import os
from contextlib import suppress
from typing import Any

from sae_pipeline.analysis.labels.chat import Chat
from sae_pipeline.config.labels import Labels
from sae_pipeline.errors import ConfigError, PipelineError, first_line

_REFUSALS = (400, 413, 422)
"""The statuses that can be about one prompt alone."""
_PLAIN_PROMPT: Any = [{"role": "user", "content": "Reply with the word yes."}]


class EndpointError(PipelineError):
    """A request failed, retries and all."""


class Endpoint(Chat):
    sees_pictures = True

    def __init__(self, config: Labels, where: str) -> None:
        try:
            import openai
        except ImportError:
            raise ConfigError(f"{where}.url needs the `openai` extra. Install `sae-pipeline[openai]`.") from None
        # Only the variable that the project file names, or a key for one service would go to another.
        key = os.environ.get(config.api_key_env) if config.api_key_env else "none"
        if not key:
            raise ConfigError(f"{where}.api_key_env: that variable is not set. Set it to the endpoint's key.")
        self._config = config
        self._where = where
        self._errors = openai.APIError
        self._key = key
        self._has_answered = False
        self._client = openai.OpenAI(
            base_url=config.url, api_key=key, max_retries=config.retries, timeout=config.timeout
        )

    def _answers_other_prompts(self) -> bool:
        """It tells a prompt that is refused, as by a content filter, from a wrong model name or key."""
        if not self._has_answered:
            with suppress(self._errors):
                self._client.chat.completions.create(model=str(self._config.model), messages=_PLAIN_PROMPT)
                self._has_answered = True
        return self._has_answered

    def reply(self, messages: list[Any]) -> str:
        try:
            answer = self._client.chat.completions.create(model=str(self._config.model), messages=messages)
            self._has_answered = True
            content = answer.choices[0].message.content
        except self._errors as error:
            if self._config.api_key_env:
                cause = first_line(error).replace(self._key, "…")
            else:
                cause = first_line(error)
            if getattr(error, "status_code", None) in _REFUSALS and self._answers_other_prompts():
                self.refusal = cause
                return ""
            raise EndpointError(
                f"{self._where}: {self._config.url} failed: {cause}. Check `url`, `model` and `api_key_env`, or lower "
                "`concurrency`, and run again. Finished answers are kept."
            ) from None
        except (ValueError, TypeError, AttributeError, LookupError):  # the body is no chat completion
            return ""
        return content if isinstance(content, str) else ""
