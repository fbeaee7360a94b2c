"""What an image model's own preprocessor does to the values of pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.errors import ConfigError, first_line
from sae_pipeline.models.families import image_settings

_COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255], [40, 120, 200]], np.uint8)
"""Black and the primaries give the map, and the last colour tests it."""
_SIDE = 32
_TOLERANCE = 1e-4


def pixel_map(pretrained: Pretrained) -> list[list[float]] | None:
    """Each output channel's weights for red, green and blue in [0, 1], followed by its offset.

    It is measured by running the preprocessor, which may also rescale, shift or swap the channels.
    None where its mean and deviation say all that it does.
    """
    stated = image_settings(pretrained)
    if not stated or not _has_preprocessor(stated, pretrained.read_json("config.json") or {}):
        return None
    outputs = _processed(pretrained)
    terms = np.column_stack([(outputs[1:4] - outputs[0]).T, outputs[0]])
    if not np.allclose(terms @ [*_COLOURS[4] / 255, 1], outputs[4], rtol=_TOLERANCE, atol=_TOLERANCE):
        raise ConfigError(
            f"{pretrained.where}: the preprocessor of {pretrained.name} is not linear in the pixels. Wrap the model "
            "and that step in a `module:factory` of your own."
        )
    is_plain = np.allclose(terms, _of_mean_and_deviation(stated), rtol=_TOLERANCE, atol=_TOLERANCE)
    return None if is_plain else np.round(terms, 5).tolist()


def _has_preprocessor(stated: dict[str, Any], config: dict[str, Any]) -> bool:
    """timm's models, and files that name no class, have only a mean and a deviation."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    names_class = "image_processor_type" in stated or "feature_extractor_type" in stated
    return "pretrained_cfg" not in config and (names_class or config.get("model_type") in IMAGE_PROCESSOR_MAPPING_NAMES)


def _of_mean_and_deviation(stated: dict[str, Any]) -> NDArray[np.float64]:
    """NaN where the files state none, although the preprocessor normalizes."""
    if stated.get("do_normalize") is False:
        return np.eye(3, 4)
    mean, deviation = (np.broadcast_to(np.array(stated.get(key), float), 3) for key in ("image_mean", "image_std"))
    return np.column_stack([np.diag(1 / deviation), -mean / deviation])


def _processed(pretrained: Pretrained) -> NDArray[np.float64]:
    """[colours, 3]: the middle of a picture of each colour, after the preprocessor."""
    from transformers import AutoImageProcessor

    pictures = [Image.new("RGB", (_SIDE, _SIDE), tuple(colour.tolist())) for colour in _COLOURS]
    try:
        processor = pretrained.load(AutoImageProcessor, trust_remote_code=False)
        values = processor(images=pictures, return_tensors="pt")["pixel_values"]
        values = values[(slice(None), *[0] * (values.ndim - 4))]  # some cut a picture into tiles
        return np.asarray(values[:, :, values.shape[2] // 2, values.shape[3] // 2].double().reshape(len(pictures), 3))
    except Exception as error:  # each preprocessor has its own kinds
        raise ConfigError(
            f"{pretrained.where}: the preprocessor of {pretrained.name} gives no plain pictures ({first_line(error)}). "
            "Set `image_mean` and `image_std`."
        ) from error
