"""Stored rows, and the same rows worked out with plain PyTorch, one item at a time."""

import torch

from sae_pipeline import open_activations, open_dataset


def signals(module, run):
    """What goes into and comes out of `module` during `run()`."""
    seen = {}

    def note(_, args, output):
        seen["input"], seen["output"] = args[0], output[0] if isinstance(output, tuple) else output

    with module.register_forward_hook(note), torch.no_grad():
        run()
    if seen["input"].shape == seen["output"].shape:
        seen["diff"] = seen["output"] - seen["input"]
    return seen


def origins(rows):
    return [rows.origin(index) for index in range(len(rows))]


def stored(bench, site, split="train"):
    return open_activations(bench.store / "memmaps" / site, split)


def assert_rows_equal(bench, site, dataset, expected, split="train", tolerance=1e-4):
    """`expected(item)` is [positions, width]. Returns the positions that each item has rows for."""
    rows, items = stored(bench, site, split), open_dataset(bench.store / "datasets" / dataset, split)
    places = origins(rows)
    with torch.no_grad():
        wanted = {item: expected(items[item]) for item in {place.item for place in places}}
    reference = torch.stack([wanted[place.item][place.position] for place in places])
    torch.testing.assert_close(rows[:], reference, atol=tolerance, rtol=tolerance)
    assert all(place.path == items.origin(place.item).path for place in places)
    positions = {item: [] for item in range(len(items))}
    for place in places:
        positions[place.item].append(place.position)
    return positions


def grid_rows(signal):
    """[1, channels, height, width] as [positions, channels]."""
    return signal[0].flatten(1).T
