"""What the decoders of text and of chat share."""

import os
from functools import cached_property
from typing import Any

from sae_pipeline.datasets.decoder import Decoder
from sae_pipeline.datasets.details import TokenFormat
from sae_pipeline.engine.hub.pretrained import Pretrained, Template, vocabulary_digest


class TokenDecoder(Decoder):
    batch_pieces = 4096

    def __init__(self, context: int, tokenizer: Pretrained, workers: int) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", str(workers))
        self._context = context
        self._pretrained = tokenizer
        self.batch_bytes = workers << 19

    @cached_property
    def _tokenizer(self) -> Any:
        return self._pretrained.tokenizer()

    @cached_property
    def _template(self) -> Template:
        return Template.of(self._tokenizer, self._pretrained.start_token(self._tokenizer))

    def token_format(self) -> TokenFormat:
        return TokenFormat(
            context=self._context,
            prefix=self._template.prefix,
            suffix=self._template.suffix,
            special_ids=self._template.special_ids,
            pad_id=self._template.pad_id,
            vocabulary_size=len(self._tokenizer),
            vocabulary=vocabulary_digest(self._tokenizer),
        )
