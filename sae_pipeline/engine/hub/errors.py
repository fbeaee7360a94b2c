"""Saying why the Hugging Face hub did not give something."""

from collections.abc import Iterator

from sae_pipeline.errors import first_line


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """transformers and diffusers wrap the hub's errors in their own."""
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def refusal(error: BaseException, repository: str) -> str | None:
    """The cause and the fix, if the hub refused access. `repository` is as in its address, such as `datasets/a/b`."""
    from huggingface_hub.errors import GatedRepoError

    page = f"https://huggingface.co/{repository}"
    causes = list(_causes(error))
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"it is gated. Accept its licence at {page}, and then run `hf auth login`."
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    refused = statuses & {401, 403}
    if refused:
        return (
            f"the hub refused access ({min(map(str, refused))}). Check the name. If it is gated or private, accept its "
            f"licence at {page}, and then run `hf auth login`."
        )
    return None


def explained(error: BaseException, repository: str, fix: str) -> str:
    """The refusal, or else the error with that fix."""
    return refusal(error, repository) or f"{first_line(error)}. {fix}"
