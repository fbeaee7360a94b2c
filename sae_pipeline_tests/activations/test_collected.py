from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sae_pipeline.activations.harvest.buffers import RowBuffers
from sae_pipeline.activations.harvest.collected import ToStore, ToTrain
from sae_pipeline.activations.storage.rows import are_finite, as_stored, check_finite, to_tensor
from sae_pipeline.errors import DataError
from sae_pipeline.models import positions

DTYPES = ["float16", "bfloat16", "float32"]


@pytest.fixture
def kept_rows(monkeypatch):
    monkeypatch.setattr(positions, "chosen", lambda spec, layout, mask: mask)
    spec = SimpleNamespace(config=SimpleNamespace(positions="all"), modality=SimpleNamespace(has_tokens=True))
    spec.embedding, spec.normalizes = None, False
    adapter, layout = SimpleNamespace(spec=spec, timesteps=[-1]), SimpleNamespace(positions=None, timesteps=1)
    return lambda mask: positions.KeptRows(adapter, layout, mask)


@pytest.mark.parametrize("seed", range(30))
def test_rows_arrive_in_the_order_of_their_items_whatever_is_dropped(kept_rows, seed):
    random, dtype = np.random.default_rng(seed), DTYPES[seed % 3]
    width, share = random.choice([3, 8, 24]), random.choice([0.1, 0.7, 0.98])
    mask = torch.from_numpy(random.random((11, 9)) < share)
    signal = torch.from_numpy(random.normal(size=(11, 1, 9, width))).float()
    signal[~mask[:, None]] = torch.nan  # as at padding
    counts, buffers = mask.sum(1).numpy(), RowBuffers()
    stored, streamed = ToStore(counts, width, dtype, buffers, "x"), ToTrain(counts, width, dtype, buffers, "y", "cpu")
    for places in np.array_split(random.permutation(11), 3):
        for each in (stored, streamed):
            each.add(places.tolist(), kept_rows(mask[places]), signal[places])
    stored.settle()
    expected = signal[:, 0][mask].to(getattr(torch, dtype))
    assert torch.equal(to_tensor(stored.values), expected)
    assert torch.equal(streamed.values, expected)
    assert stored.where.tolist() == [[*place, -1] for place in mask.nonzero().tolist()]

    others = torch.from_numpy(random.random(11) < 0.5)
    streamed.zero(others.numpy())
    assert torch.equal(streamed.values, expected * ~others[mask.nonzero()[:, :1]])


@pytest.mark.parametrize("kept", [2, 9])
@pytest.mark.parametrize(
    ("value", "said"), [(torch.nan, "non-finite"), (-torch.inf, "non-finite"), (-1e6, r"1e\+06, .*range of float16")]
)
def test_a_kept_value_that_cannot_be_stored_is_refused(kept_rows, kept, value, said):
    signal, stored = torch.ones(2, 1, 9, 4), ToStore(np.array([kept, kept]), 4, "float16", RowBuffers(), "lm.x")
    signal[1, 0, 1, 3] = value

    def store():
        stored.add([1, 0], kept_rows((torch.arange(9) < kept).expand(2, -1)), signal)
        stored.settle()

    with pytest.raises(DataError, match=f"lm.x .*{said}"):
        store()


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
def test_finite_values_are_told_by_their_bits(dtype):
    dtype = getattr(torch, dtype)
    top = torch.finfo(dtype).max
    for value in (0.0, 1.0, top, torch.inf, torch.nan):
        for sign in (1, -1):
            rows = torch.tensor([[1, -1, sign * value]], dtype=dtype)
            assert are_finite(as_stored(rows)) == bool(rows.isfinite().all())
    check_finite(torch.full((2, 4), top, dtype=dtype), "x")  # though their sum is not
    with pytest.raises(DataError, match="x gives values that are not finite"):
        check_finite(torch.tensor([[torch.inf, -torch.inf]], dtype=dtype), "x")


def test_memory_is_lent_again_only_once_no_view_of_it_is_left():
    buffers = RowBuffers()
    first = buffers.take("x", 100, 4, "float16")
    address, views = first.ctypes.data, [first[3:5], to_tensor(first)[:-1]]
    del first
    held = []
    while views:
        held.append(buffers.take("x", 100, 4, "float16"))
        assert held[-1].ctypes.data != address
        views.pop()
    assert buffers.take("x", 105, 4, "float16").ctypes.data == address
