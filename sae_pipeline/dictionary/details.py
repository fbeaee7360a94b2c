"""What the manifest of `saes/<name>` says, beside its metrics. It imports no torch."""

from typing import Any

from pydantic import ConfigDict

from sae_pipeline.engine.store.details import Details


class TrainingSummary(Details):
    """A trained SAE also has its batch size, learning rate, device and precision here."""

    model_config = ConfigDict(extra="allow")

    latents: int
    steps: int
    rows: int
    resumed_from_step: int = 0


class Trained(Details):
    training: TrainingSummary


class SaeHistory(Details):
    formerly: list[str] = []
    """The keys that it had before it was renamed."""
    trained_ns: int | None = None
    """When its weights were trained, if an earlier version had them."""
    restored_for: Any = None
    """The training data for which `restore` chose these weights."""
    changes: dict[str, Any] = {}
    """How many features have each status against the version before, and under `shifted` those that moved most."""


class SaeDoubts(Details):
    retraining_is_better: str | None = None
    """Why it should not be continued again."""
    doubts: list[str] = []
    """Signs that an imported SAE is for other rows."""
    l0_without_repeats: float | None = None
    """Where one row makes up much of the data."""
