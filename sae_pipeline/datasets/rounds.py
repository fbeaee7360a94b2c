"""Reading only as much as a cap needs, from across the files.

In each round every file has a turn, in the order of their hashes, and a turn is twice as long as the last. So the order
of reading follows from the files alone, and a larger cap reads what a smaller one did, and more.
`spreading` gives the order within a file.
"""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.datasets.caps import holdout_units
from sae_pipeline.datasets.decoder import Piece
from sae_pipeline.datasets.ingest import Ingest
from sae_pipeline.datasets.readings import Reading
from sae_pipeline.datasets.spreading import first_turn
from sae_pipeline.engine.files.raw_file import RawFolder
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.listing import ListedFile
from sae_pipeline.engine.store.units import TRAIN, VAL

_OPEN_FILES = 16
"""Others are opened again for their next turn, and read from the start."""
_BATCH = 1024


def _by_hash(listing: list[ListedFile]) -> list[int]:
    return sorted(range(len(listing)), key=lambda number: listing[number].digest)


def ranks(listing: list[ListedFile], file: NDArray[np.int64], index: NDArray[np.int64]) -> NDArray[np.int64]:
    """The place in the order of reading of each unit, from its file's number and its turn within that file."""
    turns = np.array([first_turn(each.size) for each in listing])
    rounds = np.frexp(index // turns[file] + 1)[1]
    return np.argsort(np.lexsort((index, np.argsort(_by_hash(listing))[file], rounds)))


def read_up_to(
    cap: int, ingest: Ingest, folder: RawFolder, listing: list[ListedFile], progress: Progress
) -> list[Reading]:
    """One reading for each file, as far as it was read. Units past what a split needs are not computed."""
    readings = [Reading("", error=file.error, is_opened=bool(file.error)) for file in listing]
    splits = ingest.splits
    order = _by_hash(listing)
    sizes = [0, 0]
    counts = [0, 0]
    seen = set[bytes]()

    def lacking(split: int) -> float:
        if split == TRAIN:
            return max(cap - sizes[TRAIN], 0)
        return max(cap * splits.share_of_cap - sizes[VAL], counts[VAL] < holdout_units(splits.share_of_cap))

    def fill(pieces: Iterator[Piece], held_out: bool, room: Callable[[], float]) -> None:
        while (left := room()) > 0:
            batch: list[tuple[bytes, int]] = []
            for piece in pieces:
                split = int(held_out or units.draw(piece.unit) < splits.fraction)
                if piece.unit in seen or (split == TRAIN and not lacking(TRAIN)):
                    continue
                seen.add(piece.unit)
                batch.append((piece.unit, split))
                ingest.take(piece, held_out)
                left -= ingest.modality.most_in(piece.size)
                if left <= 0 or len(batch) == _BATCH:
                    break
            if not batch:
                return
            ingest.flush()
            for unit, split in batch:
                sizes[split] += ingest.sizes.get(unit, 0)
                counts[split] += unit in ingest.sizes
                progress.advance(ingest.sizes.get(unit, 0))

    def side(held_out: bool) -> Generator[Piece, None, None]:
        numbers = [at for at in order if splits.is_held_out(listing[at]) == held_out and not listing[at].error]
        return _in_rounds(numbers, ingest, folder, listing, readings)

    with closing(side(False)) as training, closing(side(True)) as holdout:
        fill(holdout, True, lambda: lacking(VAL))
        fill(training, False, lambda: lacking(TRAIN) + (0 if splits.by_file else lacking(VAL)))
        fill(holdout, True, lambda: cap - sum(sizes))
    for reading in readings:
        reading.put_in_file_order()
    return readings


def _in_rounds(
    numbers: list[int], ingest: Ingest, folder: RawFolder, listing: list[ListedFile], readings: list[Reading]
) -> Generator[Piece, None, None]:
    paused: dict[int, Generator[Piece, None, None]] = {}
    with ExitStack() as stack:
        stack.callback(_close_all, paused)
        for doubling in itertools.count():
            unfinished = []
            resumed = {listing[number] for number in paused}
            files = folder.fetched((listing[at] for at in numbers), lambda file: file.listed not in resumed)  # noqa: B023
            for number, file in zip(numbers, stack.enter_context(closing(files)), strict=False):
                start = first_turn(file.listed.size) * (2**doubling - 1)
                end = 2 * start + first_turn(file.listed.size)
                if number not in paused:
                    readings[number] = Reading("")
                    paused[number] = ingest.spread_pieces(file, readings[number])
                    next(itertools.islice(paused[number], start, start), None)
                yield from itertools.islice(paused[number], end - start)
                is_finished = len(readings[number]) < end
                unfinished += [] if is_finished else [number]
                if is_finished or len(paused) > _OPEN_FILES:
                    paused.pop(number).close()
            numbers = unfinished
            if not numbers:
                return


def _close_all(paused: dict[int, Generator[Piece, None, None]]) -> None:
    for pieces in paused.values():
        pieces.close()
