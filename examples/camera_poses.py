"""Joins two camera-pose sources with different fields into batches of 6 + 2 rows. The data is made up.

python examples/camera_poses.py
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sae_pipeline import MixedLoader

Row = dict[str, Any]


def turn(angle: float, first: int, second: int) -> Tensor:
    """The rotation by `angle` in the plane of two axes."""
    matrix = torch.eye(3)
    matrix[first, first] = matrix[second, second] = math.cos(angle)
    matrix[first, second] = -math.sin(angle)
    matrix[second, first] = math.sin(angle)
    return matrix


def full_view() -> Row:
    """A view whose whole pose is known. `relative_rotation` is from a camera that looks straight at the object."""
    azimuth = 2 * math.pi * torch.rand(1).item()
    elevation, yaw, pitch = (torch.rand(3) - 0.5).tolist()
    radius = 1 + torch.rand(1).item()
    orbit = turn(azimuth, 2, 0) @ turn(elevation, 2, 1)
    relative = turn(yaw, 2, 0) @ turn(pitch, 2, 1)
    angles = [math.sin(azimuth), math.cos(azimuth), math.sin(elevation), math.cos(elevation)]
    return {
        "image": torch.rand(3, 16, 16),
        "rotation": orbit @ relative,
        "translation": radius * orbit[:, 2],
        "relative_rotation": relative,
        "pose": torch.tensor([*angles, radius, yaw, pitch]),
    }


def azimuth_view(category: str) -> Row:
    """A view of which only the azimuth is known."""
    return {"image": torch.rand(3, 16, 16), "azimuth": 2 * math.pi * torch.rand(()), "category": category}


def with_pose(row: Row) -> Row:
    """Adds the 7-vector, with only the sine and cosine of the azimuth filled in."""
    pose = torch.zeros(7)
    pose[0] = row["azimuth"].sin()
    pose[1] = row["azimuth"].cos()
    return row | {"pose": pose}


def make_loader() -> MixedLoader:
    full = [full_view() for _ in range(60)]
    partial = [with_pose(azimuth_view(category)) for category in ["car", "chair", "mug"] * 3]
    loaders = {"full": DataLoader(full, 16, shuffle=True), "azimuth": DataLoader(partial, 4, shuffle=True)}
    return MixedLoader(loaders, {"full": 6, "azimuth": 2})


def main() -> None:
    torch.manual_seed(0)
    loader = make_loader()
    batch = next(iter(loader))
    print(f"{len(loader)} batches. The first has rows from {[loader.names[number] for number in batch.source]}")
    for field, mask in batch.masks.items():
        print(f"{field:18} known for {mask.int().tolist()}")
    print(batch["pose"])


if __name__ == "__main__":
    main()
