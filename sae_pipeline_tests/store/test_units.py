import numpy as np
import pytest

from sae_pipeline.engine.store import units
from sae_pipeline.errors import DataError


def table_of(numbers):
    return units.new_table([units.unit_id(str(number).encode()) for number in numbers])


def test_the_hash_alone_picks_the_split():
    table = table_of(range(5000))
    assert units.assign_splits(table, 0.2, "d") == []
    expected = [int.from_bytes(units.unit_id(str(n).encode())[8:]) / 2**64 < 0.2 for n in range(5000)]
    assert table["split"].tolist() == expected
    assert np.mean(expected) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("fraction", "held_out"), [(1e-9, 1), (1 - 1e-9, 4)])
def test_an_empty_side_gets_one_unit_with_a_warning(fraction, held_out):
    table = table_of(range(5))
    (warning,) = units.assign_splits(table, fraction, "d")
    assert "nearest" in warning
    assert table["split"].sum() == held_out


def test_a_single_unit_cannot_be_split():
    assert units.assign_splits(table_of([0]), 0, "d") == []
    with pytest.raises(DataError, match="val_fraction: 0"):
        units.assign_splits(table_of([0]), 0.1, "d")


def test_ids_with_zero_bytes_are_told_apart():
    ids = [b"a" + bytes(15), bytes(16), b"a" + bytes(14) + b"\1"]
    stored = np.array(ids, units.ID)
    assert units.find(stored, np.array([*ids[::-1], b"b" * 16], units.ID)).tolist() == [2, 1, 0, -1]
    assert [units.whole_id(each) for each in stored] == ids


def test_repeats_become_distinct_and_stay_on_one_side():
    ids = table_of([1, 2, 1, 1])["id"]
    numbered = units.number_repeats(ids)
    assert len(set(numbered.tolist())) == 4
    assert units.draws(numbered).tolist() == units.draws(ids).tolist()
