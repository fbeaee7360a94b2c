import io
import tarfile

import numpy as np
import pytest
import webdataset

from sae_pipeline.activations.storage.formats import TarFormat
from sae_pipeline.activations.storage.rows import Rows
from sae_pipeline.engine.store.draft import describe


def saved(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize("seed", range(12))
def test_a_shard_is_what_webdataset_writes_and_knows_its_digest(seed, tmp_path):
    random, expected = np.random.default_rng(seed), io.BytesIO()
    options = {"user": "sae", "group": "sae", "mtime": 0, "format": tarfile.USTAR_FORMAT}
    writer = TarFormat().writer(tmp_path, 0)
    with webdataset.TarWriter(expected, encoder=False, **options) as theirs:
        for count in random.integers(1, 70 if seed else 400_000, random.integers(1, 9)):
            rows = Rows(random.random((count, 24)).astype("<f2"), random.integers(99, size=(count, 3), dtype=np.int32))
            writer.add(unit := random.bytes(16), rows)
            theirs.write({"__key__": unit.hex(), "rows.npy": saved(rows.values), "where.npy": saved(rows.where)})
    writer.close()
    assert (tmp_path / "tar").read_bytes() == expected.getvalue()
    assert writer.records == {"tar": describe(tmp_path / "tar")}
