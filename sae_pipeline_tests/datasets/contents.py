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
