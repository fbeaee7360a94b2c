"""Writing the codes of a whole data set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import Coded, encode_rows
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError


def write_sparse(sae: Sae, rows: Activations, target: Path, runtime: Runtime) -> list[Path]:
    """A CSR matrix [rows, latents], for `scipy.sparse.load_npz`."""
    parts = [
        sparse.csr_matrix(
            (coded.values.cpu().numpy(), coded.pattern.latents.cpu().numpy(), coded.pattern.offsets.cpu().numpy()),
            shape=(len(coded.x), sae.latents),
        )
        for coded in _all_codes(sae, rows, runtime)
    ]
    path = target if target.suffix == ".npz" else target.with_name(f"{target.name}.npz")
    with whole_or_absent(path) as temporary, temporary.open("wb") as file:
        sparse.save_npz(file, sparse.vstack(parts, "csr"), compressed=False)
    return [path]


def write_msae(sae: Sae, rows: Activations, target: Path, runtime: Runtime) -> list[Path]:
    """Headerless float32 codes and reconstructions, with their shapes in their names."""
    shapes = (f"repr_{len(rows)}_{sae.latents}", f"output_{len(rows)}_{len(sae.b_dec)}")
    paths = [target.with_name(f"{target.name}_{shape}.npy") for shape in shapes]
    with ExitStack() as stack:
        codes, outputs = (stack.enter_context(stack.enter_context(whole_or_absent(path)).open("wb")) for path in paths)
        for coded in _all_codes(sae, rows, runtime):
            dense = torch.zeros((len(coded.x), sae.latents), device=coded.x.device)
            codes.write(dense.index_put_((coded.pattern.rows, coded.pattern.latents), coded.values).cpu().numpy().data)
            outputs.write(coded.reconstruction(sae).cpu().numpy().data)
    return paths


def _all_codes(sae: Sae, rows: Activations, runtime: Runtime) -> Iterator[Coded]:
    if not len(rows):
        raise ConfigError("That split has no rows. Choose another.")
    progress = Progress(runtime.log, "Encoding", len(rows), "rows")
    for start in range(0, len(rows), 1 << 20):
        for coded in encode_rows(sae, rows, np.arange(start, min(start + (1 << 20), len(rows)))):
            yield coded
            progress.advance(len(coded.x))


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = durable.sibling(path)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
