"""Columns as people write them, and those that cannot be studied."""

from datetime import date, timedelta

import pytest

from sae_pipeline.analysis.studies.documents import ColumnReader
from sae_pipeline.errors import DataError

DAYS = [date(2024, 1, 1) + timedelta(days) for days in range(180)]


def asked(values, column="x", written=None):
    reader = ColumnReader(column, "--by")
    for value in values:
        reader.add({written or column: value}, None)
    return reader.question()


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1", "2.0", " 5 ", "NA", ""], [1, 2, 5]),
        (["4,5", "1.200,5", "3"], [4.5, 1200.5, 3]),
        (["$1,200.50", "-3e2", "12%"], [1200.5, -300, 12]),
        ([1, 2.5, 3, None, float("nan")], [1, 2.5, 3]),
    ],
)
def test_numbers(cells, numbers):
    question = asked(cells * 20)
    assert question.kind == "numbers"
    assert question.outcomes[question.bins >= 0, 0].tolist() == numbers * 20
    assert bool(question.notes) == (len(cells) > len(numbers))


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT10:00:00Z",
        "%m/%d/%Y",
        "%d/%m/%Y 9:30",
        "%d.%m.%Y",
        "%B %d, %Y",
        "%d-%b-%y",
        "%Y%m%d",
        None,
    ],
)
def test_dates(form):
    question = asked([day.strftime(form) if form else day for day in DAYS])
    assert question.groups == ["later", "earlier", *(f"2024-0{month}" for month in range(1, 7))]
    assert question.bins.tolist() == [day.month - 1 for day in DAYS]
    assert question.middle_day == "2024-03-31"


@pytest.mark.parametrize(
    ("column", "cells", "groups"),
    [
        ("x", ["Yes", "yes ", "Yes", "No"], ["No", "Yes"]),
        ("x", [True, False], ["False", "True"]),
        ("x", ["0", "1", "1.0", "NA"], ["0", "1"]),
        ("x", ["1.1", "1.9", "1.10"], ["1.1", "1.10", "1.9"]),
        ("label", [0, 1, 2], ["0", "1", "2"]),
        ("x", ["NA", "EU", "None"], ["EU", "NA", "None"]),
    ],
)
def test_classes(column, cells, groups):
    assert asked(cells * 20, column, column.upper()).groups == groups


def test_a_class_of_three_rows_is_left_out_and_named():
    question = asked(["a", "b"] * 20 + ["c"] * 3)
    assert (question.groups, question.bins[-3:].tolist()) == (["a", "b"], [-1] * 3)
    assert "'c' has 3" in question.notes[0]


def test_one_huge_number_does_not_decide():
    assert asked([*(at % 50 / 2 for at in range(400)), 1e9]).outcomes.max() == 24.5


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("x", ["a"] * 50, "'x' is 'a' wherever it has a value"),
        ("x", [None] * 50, "empty in every row"),
        ("x", ["a"] * 50 + ["b"] * 3, "two groups of 20 documents or more, and under 'x', 'b' has 3"),
        ("x", range(100), "holds ids"),
        ("reviewId", range(0, 10_000, 97), "holds ids"),
        ("x", [f"u{at}" for at in range(100)], "100 different values in 100 rows"),
        ("x", [f"01/0{month}/2024" for month in range(1, 7)] * 9, "'01/02/2024' may have the day or the month first"),
        ("x", [[1]] * 50, "holds lists"),
    ],
)
def test_what_cannot_be_studied_is_named(column, cells, message):
    with pytest.raises(DataError, match=message):
        asked(cells, column)


def test_a_missing_column_gets_a_suggestion():
    with pytest.raises(DataError, match=r"no column 'star' .* Did you mean 'stars'"):
        asked([1, 2], "star", "stars")
