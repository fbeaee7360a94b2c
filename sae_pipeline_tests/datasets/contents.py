"""What a built dataset holds, as plain values that can be compared."""

from sae_pipeline import open_dataset


def plain(item):
    if isinstance(item, dict):
        return tuple((size, pixels.numpy().tobytes()) for size, pixels in item.items())
    return item if isinstance(item, str) else tuple(item.tolist())


def contents(path):
    """Each split's (file, item) pairs in order."""
    splits = {split: open_dataset(path, split) for split in ("train", "val")}
    return {split: [(data.origin(n).path, plain(data[n])) for n in range(len(data))] for split, data in splits.items()}


def built(bench, name="text", **changes):
    bench.settings["datasets"][name] |= changes
    bench.build(until="datasets")
    return contents(bench.store / "datasets" / name)


def items(found):
    """Of each split, without their files."""
    return {split: [item for _, item in pairs] for split, pairs in found.items()}


def paths(found):
    return {path for pairs in found.values() for path, _ in pairs}
