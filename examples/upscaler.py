"""Trains an 8x8 to 64x64 upscaler on a folder of images, then an SAE on its first block.

python examples/upscaler.py PHOTOS [--out upscaler-project] [--steps 500]
"""

import argparse
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch.nn.functional import mse_loss
from upscaler_model import LARGE, SMALL, Upscaler

from sae_pipeline import ImageLoader, PipelineError, build


def write_project(images: Path, out: Path, rows: int) -> Path:
    project = {
        "datasets": {"photos": {"kind": "images", "path": str(images.resolve()), "resolutions": [SMALL, LARGE]}},
        "activations": {
            "upscaler": {
                "dataset": "photos",
                "model": "upscaler_model:Upscaler",
                "weights": "upscaler.safetensors",
                "resolution": SMALL,
                "sites": {"first": "blocks.0"},
            }
        },
        "saes": {"features": {"data": "upscaler/first", "latents": 256, "k": 8, "rows": rows}},
    }
    out.mkdir(parents=True, exist_ok=True)
    # Beside the project file, where the pipeline looks for modules.
    (out / "upscaler_model.py").write_bytes(Path(__file__).with_name("upscaler_model.py").read_bytes())
    (out / "sae.yaml").write_text(yaml.safe_dump(project, sort_keys=False))
    return out / "sae.yaml"


@torch.no_grad()
def held_out_error(model: Upscaler, dataset: Path) -> float:
    loader = ImageLoader(dataset, "val")
    errors = [(model.upscale(batch.sequence(SMALL)) - batch.grid(LARGE)).square().mean((1, 2, 3)) for batch in loader]
    return torch.cat(errors).mean().item()


def train(dataset: Path, steps: int) -> Upscaler:
    torch.manual_seed(0)
    model = Upscaler()
    loader = ImageLoader(dataset, "train", batch_size=16)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    before = held_out_error(model, dataset)
    for _ in range(steps):
        batch = loader.sample()
        optimizer.zero_grad()
        mse_loss(model.upscale(batch.sequence(SMALL)), batch.grid(LARGE)).backward()
        optimizer.step()
    print(f"Held-out squared error: {before:.4f} before training, {held_out_error(model, dataset):.4f} after")
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path, help="a folder of images")
    parser.add_argument("--out", type=Path, default=Path("upscaler-project"), help="the project's folder")
    parser.add_argument("--steps", type=int, default=500, help="the upscaler's training steps")
    parser.add_argument("--rows", type=int, default=200_000, help="the SAE's training rows")
    options = parser.parse_args(arguments)

    project = write_project(options.images, options.out, options.rows)
    dataset = build(project, "files/photos,datasets/photos")["datasets/photos"]
    save_file(train(dataset, options.steps).state_dict(), options.out / "upscaler.safetensors")
    built = build(project)
    print(f"SAE: {built['saes/features']}\nReport: {built['reports/features'] / 'index.html'}")


if __name__ == "__main__":
    try:
        main()
    except PipelineError as error:
        raise SystemExit(str(error)) from None
