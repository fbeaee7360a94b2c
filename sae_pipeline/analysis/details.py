"""What the manifests of evaluations, features, labels, reports and studies say. It imports no torch."""

from pydantic import Field

from sae_pipeline.engine.store.details import Details


class FvuDiagnostics(Details):
    flattery: dict[str, list[str]] = {}
    """By cause, the warnings that the FVU looks better than the SAE is."""


class FeatureDetails(Details):
    latents: int
    alive: int
    rows: int
    rare_rows: int
    """Further rows, which were searched for examples of rare features."""


class CrosscoderDetails(Details):
    own_features: dict[str, int]
    """By source, the features that only it has."""
    artefacts: int
    """Those that seem to be one source's, and that latent scaling refutes."""


class LabelledVersion(Details):
    """Both are digests."""

    weights: str
    samples: str


class LabelDetails(Details):
    of_version: LabelledVersion = Field(validation_alias="of", serialization_alias="of")
    labelled: int
    unreliable: int
    mean_score: float | None = None
    by_people: int
    unplaced: int
    """People's labels that have no feature."""


class EmbedderDetails(Details):
    """The sentence embedder that the features' meanings are from."""

    embedder: str | None = None
    embedder_identity: str | None = None


class ChatRequests(Details):
    unanswered: int | None = None
    """The features that the chat model has yet to label."""


class ReportDetails(Details):
    alive: int
    dead: float | None = None
    """The share of the latents."""
    stamp: str | None = None
    """Its pages and their data carry this, so that two versions are never mixed."""


class SweepDetails(Details):
    variants: int
    best_fvu: float


class StudyDetails(Details):
    documents: int
    distinct: int
    """With copies counted once."""
    tested: int
    confirmed: int
    explained: dict[str, float]
    """By what the column is predicted from: AUROC for groups, and R² for a number."""
    strongest: list[str]
    """The first few confirmed findings, in words."""
