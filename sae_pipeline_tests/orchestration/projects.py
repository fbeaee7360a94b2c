"""The cheapest projects that reach a report, and ways to look at their stores."""

import numpy as np

from testbed import tiny

SAE = {"latents": 32, "k": 4, "rows": 2048, "batch_size": 128, "report_rows": 512}
PIXEL_KEYS = [
    "files/images",
    "datasets/images",
    "shards/px",
    "memmaps/px/patches",
    "saes/s",
    "evals/s",
    "features/s",
    "labels/s",
    "reports/s",
]


def with_arrays(bench, **sae):
    np.save(bench.root / "rows.npy", tiny.planted_rows(2048)[0])
    bench.settings = {"activations": {"a": {"arrays": {"x": "rows.npy"}}}, "saes": {"s": {"data": "a/x", **SAE, **sae}}}
    bench.write()
    return bench


def with_pixels(bench, **sae):
    tiny.write_images(bench.root / "images", range(16))
    bench.settings = {
        "segment_mb": 0.01,
        "datasets": {"images": {"kind": "images", "path": "images", "resolutions": [32], "val_fraction": 0.25}},
        "activations": {"px": {"dataset": "images", "model": "pixels", "patch_size": 4}},
        "saes": {"s": {"data": "px/patches", **SAE, **sae}},
        "schedule": {"settle_seconds": 0},
    }
    bench.write()
    return bench


def versions(bench):
    """The current version's folder, by key."""
    links = [*bench.store.glob("[a-z]*/*"), *bench.store.glob("memmaps/*/*")]
    return {link.relative_to(bench.store).as_posix(): link.resolve() for link in links if link.is_symlink()}


def rebuilt(bench, before):
    return {key for key, version in versions(bench).items() if before.get(key) != version}


def stamps(folder):
    """What shows any write below `folder`. Locks hold nothing, and are left out."""
    paths = (path for path in folder.rglob("*") if not path.is_dir() and ".locks" not in path.parts)
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in paths}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)
