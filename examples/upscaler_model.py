"""A small transformer that turns 8x8 images into 64x64 ones."""

import torch
from torch import Tensor, nn

from sae_pipeline import PixelHead, PixelStem

SMALL = 8
LARGE = 64
FACTOR = LARGE // SMALL


class Upscaler(nn.Module):
    """One token per small pixel. Each token then becomes the 8x8 large pixels that it covers."""

    def __init__(self, width: int = 64, depth: int = 2, pixel_width: int = 16) -> None:
        super().__init__()
        self.stem = PixelStem(width)
        self.places = nn.Parameter(0.02 * torch.randn(SMALL * SMALL, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.spread = nn.Linear(width, FACTOR * FACTOR * pixel_width)
        self.head = PixelHead(pixel_width)

    def upscale(self, pixels: Tensor) -> Tensor:
        """A pixel sequence [batch, 64, 3] to a grid [batch, 64, 64, 3]."""
        hidden = self.stem(pixels) + self.places
        for block in self.blocks:
            hidden = block(hidden)
        patches = self.spread(hidden).reshape(len(pixels), SMALL, SMALL, FACTOR, FACTOR, -1)
        return self.head(patches.transpose(2, 3).reshape(len(pixels), LARGE, LARGE, -1))

    def forward(self, images: Tensor) -> Tensor:
        """The pipeline calls a user's model with [batch, 3, size, size] in [0, 1]."""
        return self.upscale(images.flatten(2).transpose(1, 2))
