"""Field types and the base class that every section of the project file shares."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from sae_pipeline.errors import suggest


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _as_spelled(value: Any) -> Any:
    """`path: 001` is the folder 001, although YAML reads a number there."""
    if isinstance(value, bool):
        raise ValueError("expected text, not true or false; put it in quotes")
    return getattr(value, "spelling", str(value) if type(value) is int else value)


def _check_name(name: str) -> str:
    if not (name.isascii() and name.replace("_", "a").isalnum()):
        raise ValueError(f"{name!r} is not a valid name; use only letters, digits and underscores")
    return name


def _one_as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0, lt=2**63)]
Axis = Annotated[int, BeforeValidator(_not_boolean), Field(ge=-5, le=4)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Holdout = Annotated[Number, Field(ge=0, lt=1)]
Text = Annotated[str, BeforeValidator(_as_spelled), Field(min_length=1)]
Name = Annotated[Text, AfterValidator(_check_name)]
OneOrMany = BeforeValidator(_one_as_list)


def refuse_unknown_keys(data: Any, known: Collection[str]) -> Any:
    for key in data if isinstance(data, dict) else ():
        if key not in known:
            hint = suggest(str(key), known)
            raise PydanticCustomError("unknown_key", "unknown key. {hint}", {"key": str(key), "hint": hint})
    return data


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)

    OUTSIDE_RESULT: ClassVar[frozenset[str]] = frozenset()
    """Keys that cannot change what this section's asset holds, and so stay out of its fingerprint."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        return refuse_unknown_keys(data, cls.model_fields)

    def settings(self) -> dict[str, Any]:
        """The keys that decide the result. Unset optional keys are left out, so adding one rebuilds nothing."""
        return self.model_dump(mode="json", exclude=set(self.OUTSIDE_RESULT), exclude_none=True)
