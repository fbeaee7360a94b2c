"""The `studies` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from sae_pipeline.config.fields import Section, Text

FOLDER = "folder"
"""As `by`, the subfolder of each file."""


class Study(Section):
    sae: Text
    """The SAE whose features describe the documents."""
    by: Text | None = None
    """A column of the SAE's dataset, with classes, numbers or dates, or `folder`."""
    between: Annotated[list[Text], Field(min_length=2)] | None = None
    """In place of `by`, the `set/site` of each corpus to compare."""

    @model_validator(mode="after")
    def _asks_one_question(self) -> Self:
        if bool(self.by) == bool(self.between):
            raise ValueError(
                "give either `by`, such as a column's name, or `between`, such as [may/pooled, june/pooled]"
            )
        sets = [source.partition("/")[0] for source in self.between or ()]
        if len(set(sets)) < len(sets):
            raise ValueError("`between` names one set twice; give each corpus a set of its own")
        return self
