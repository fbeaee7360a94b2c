"""What a study asks of a column: which groups of documents to compare, or which number to explain."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from sae_pipeline.analysis.studies.values import as_days, as_numbers, doubtful_date
from sae_pipeline.errors import DataError

FEWEST_IN_GROUP = 20
_MOST_GROUPS = 20
_MOST_PERIODS = 12
_MOST_VALUES_CHARTED = 12
_CLIPPED_SHARE = 0.01
"""At each end of a column of numbers, so that a few huge values do not decide the result."""
_NAMES_CLASSES = re.compile(r"(label|class|category|cluster|topic|type|group|code)s?$", re.IGNORECASE)
_NAMES_IDS = re.compile(r"(?i:(\b|_)(id|index|key))$|[a-z](Id|ID)$")


class Cells:
    """One for each document. Each distinct text is held once."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.distinct: dict[str, int] = {}

    def add(self, cell: str) -> None:
        self.numbers.append(self.distinct.setdefault(cell, len(self.distinct)))


@dataclass
class Question:
    kind: str
    """`classes`, `numbers` or `dates`."""
    bins: np.ndarray
    """By document: its bar in a chart, or -1 if it is left out."""
    bin_names: list[str]
    outcomes: np.ndarray
    """[documents, groups] of booleans, or [documents, 1] of numbers."""
    groups: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left out, and why."""
    middle_day: str = ""
    """Of dates: where the group `later` starts."""

    @property
    def has_groups(self) -> bool:
        return self.kind != "numbers"

    @property
    def predicted(self) -> slice:
        """The outcomes that stand for the column. Of two groups, one tells the other."""
        return slice(1) if self.kind != "classes" or len(self.groups) == 2 else slice(None)

    def group_of(self, outcome: int, direction: int) -> str:
        if self.has_groups:
            return self.groups[outcome]
        return "higher" if direction > 0 else "lower"


def ask(cells: Cells, column: str, where: str, *, are_names: bool = False) -> Question:
    """`are_names` says that the cells name folders or corpora, even if they look like numbers."""
    codes = np.array(cells.numbers)
    counts = dict(zip(cells.distinct, np.bincount(codes).tolist(), strict=True))
    filled = [cell for cell in counts if cell]
    if len(filled) < 2:
        found = f"is {filled[0]!r:.60} wherever it has a value" if filled else "is empty in every row"
        raise DataError(f"{where}: {column!r} {found}, so there is nothing to compare. Choose a column that varies.")

    days = None if are_names else as_days(counts)
    numbers = None if are_names or days else as_numbers(counts)
    values = np.array(numbers or days or np.zeros(len(counts)))[codes]
    distinct = np.unique(values[~np.isnan(values)])
    are_whole = bool(numbers) and bool((distinct % 1 == 0).all())
    if are_whole and len(distinct) > 0.95 * len(values) > FEWEST_IN_GROUP:
        is_a_count = np.ptp(distinct) < 1.5 * len(distinct)
        if is_a_count or _NAMES_IDS.search(column):
            raise _holds_ids(column, where, len(distinct), len(values))
    if len(distinct) <= 2 or (are_whole and _names_classes(column, len(distinct))):
        if len(distinct) == 2 and numbers and are_whole:  # `1` and `1.0` are one class, and `NA` is none
            names = ["" if np.isnan(each) else f"{each:.15g}" for each in numbers]
        else:
            names = list(counts)
        return _of_classes(names, codes, column, where, folds_case=not are_names)

    doubtful = doubtful_date(counts) if days else None
    if doubtful:
        raise DataError(
            f"{where}: under {column!r}, {doubtful!r} may have the day or the month first. Write dates as YYYY-MM-DD."
        )
    question = _of_numbers(values, distinct) if numbers else _of_dates(values)
    unread = np.isnan(values)
    if unread.any():
        sample = list(counts)[codes[unread].max()]
        such_as = f", such as {sample!r:.40}" if sample else ""
        noun = "number" if numbers else "date"
        question.notes.append(f"Left out: {unread.sum():,} without a {noun} under {column!r}{such_as}.")
    return question


def _names_classes(column: str, distinct: int) -> bool:
    """Of a column of whole numbers."""
    return bool(_NAMES_IDS.search(column) or (_NAMES_CLASSES.search(column) and distinct <= 5 * _MOST_GROUPS))


def _holds_ids(column: str, where: str, distinct: int, rows: int) -> DataError:
    return DataError(
        f"{where}: {column!r} has {distinct:,} different values in {rows:,} rows, so it holds ids or free text. "
        "Choose a column of classes, numbers or dates."
    )


def _of_classes(names: list[str], codes: np.ndarray, column: str, where: str, *, folds_case: bool) -> Question:
    counts = np.bincount(codes)
    spellings: dict[str, str] = {}
    for number in np.argsort(-counts, kind="stable").tolist():
        name = names[number]
        names[number] = spellings.setdefault(name.casefold() if folds_case else name, name)
    sizes = Counter[str]()
    for name, count in zip(names, counts.tolist(), strict=True):
        sizes[name] += count
    empty = sizes.pop("", 0)
    large = [name for name, size in sizes.most_common() if size >= FEWEST_IN_GROUP]
    small = [(name, size) for name, size in sizes.most_common() if size < FEWEST_IN_GROUP]
    listed = ", ".join(f"{name!r:.40} has {size}" for name, size in small[:5])
    if len(large) < 2:
        if len(sizes) > max(sizes.total() / 2, FEWEST_IN_GROUP):
            raise _holds_ids(column, where, len(sizes), len(codes))
        raise DataError(
            f"{where}: a study needs two groups of {FEWEST_IN_GROUP} documents or more, and under {column!r}, "
            f"{listed or 'there is only one'}. Add documents, or join small classes."
        )
    groups = sorted(large[:_MOST_GROUPS])
    bin_of = dict.fromkeys(large, len(groups)) | {name: number for number, name in enumerate(groups)}
    bins = np.array([bin_of.get(name, -1) for name in names])[codes]
    question = Question("classes", bins, list(groups), bins[:, None] == np.arange(len(groups)), groups)
    if empty:
        question.notes.append(f"Left out: {empty:,} with nothing under {column!r}.")
    if small:
        count = sum(size for _, size in small)
        question.notes.append(f"Left out: {count:,} in classes of under {FEWEST_IN_GROUP} documents ({listed}).")
    if len(large) > _MOST_GROUPS:
        question.bin_names.append("all others")
        question.notes.append(f"Only the {_MOST_GROUPS} largest of {len(large):,} classes are described.")
    return question


def _of_numbers(values: np.ndarray, distinct: np.ndarray) -> Question:
    is_known = ~np.isnan(values)
    known = values[is_known]
    if len(distinct) <= _MOST_VALUES_CHARTED:
        starts = distinct
        clipped = values
    else:
        starts = np.unique(np.quantile(known, np.arange(5) / 5, method="lower"))
        lowest, highest = np.quantile(known, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])
        clipped = values.clip(lowest, highest) if lowest < highest else values
    bins = np.where(is_known, np.searchsorted(starts, values, "right") - 1, -1)
    ends = [values[bins == number].max() for number in range(len(starts))]
    names = [
        _short(low) if low == high else f"{_short(low)} to {_short(high)}"
        for low, high in zip(starts, ends, strict=True)
    ]
    return Question("numbers", bins, names, np.nan_to_num(clipped)[:, None])


def _short(number: float) -> str:
    """Without a comma in a year."""
    return f"{number:,.0f}" if abs(number) >= 10_000 else f"{number:.4g}"


def _of_dates(days: np.ndarray) -> Question:
    """The groups are the later half, the earlier half, and each period by itself."""
    is_known = ~np.isnan(days)
    known = days[is_known].astype(np.int64)
    distinct, day_of = np.unique(known, return_inverse=True)
    names, period_of = np.unique(_periods(distinct), return_inverse=True)
    bins = np.full(len(days), -1)
    bins[is_known] = period_of[day_of]
    middle = max(np.quantile(known, 0.5, method="higher"), distinct[1])
    large = [number for number in range(len(names)) if (bins == number).sum() >= FEWEST_IN_GROUP]
    outcomes = np.column_stack([days >= middle, days < middle, *(bins == number for number in large)])
    groups = ["later", "earlier", *names[large].tolist()]
    return Question("dates", bins, names.tolist(), outcomes, groups, middle_day=str(np.datetime64(int(middle), "D")))


def _periods(days: np.ndarray) -> list[str]:
    """The period of each day, of the shortest kind that gives only a few."""
    dates = days.astype("datetime64[D]").tolist()
    mondays = (days - (days + 3) % 7).astype("datetime64[D]")
    kinds = (
        [str(each) for each in dates],
        [f"week of {each}" for each in mondays],
        [str(each)[:7] for each in dates],
        [f"{each.year} Q{(each.month + 2) // 3}" for each in dates],
        [str(each.year) for each in dates],
        [f"{each.year // 5 * 5} to {each.year // 5 * 5 + 4}" for each in dates],
        [f"{each.year // 100 * 100} to {each.year // 100 * 100 + 99}" for each in dates],
    )
    return next((names for names in kinds if len(set(names)) <= _MOST_PERIODS), kinds[-1])
