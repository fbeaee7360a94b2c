"""The instruction model that `train --llm-labels` asks for."""

from sae_pipeline.engine.hardware import device_memory
from sae_pipeline.engine.pipeline.devices import candidates
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.errors import ConfigError

LABEL_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
"""It is under Apache 2.0, needs no access request, reads many languages, and answers without a long thought first."""
NEEDED_BYTES = 11 * 10**9
"""Its weights take 8 GB in bfloat16."""


def label_settings(kind: str, device: str) -> dict[str, str]:
    """An SAE's `labels`. It refuses before any work if the model could not run."""
    otherwise = "Remove the flag for the built-in labels, or name a smaller model or a server under `labels`."
    if kind == "images":
        raise ConfigError(
            "--llm-labels: that model reads only text. Remove the flag, and pictures are named by SigLIP."
        )
    chosen = next(iter(candidates(device)))
    if chosen == "cpu":
        raise ConfigError(f"--llm-labels: {LABEL_MODEL} needs a GPU, and this would run on the CPU. {otherwise}")
    room = device_memory(chosen)
    if room < NEEDED_BYTES:
        raise ConfigError(
            f"--llm-labels: {LABEL_MODEL} needs {format_bytes(NEEDED_BYTES)}, and {chosen} has "
            f"{format_bytes(room)} free. {otherwise}"
        )
    return {"model": LABEL_MODEL}
