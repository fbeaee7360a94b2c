"""The modality of each kind of dataset."""

from sae_pipeline.datasets.images.modality import Images
from sae_pipeline.datasets.modality import Modality
from sae_pipeline.datasets.text.modality import Text
from sae_pipeline.datasets.text.prompts import Prompts

MODALITIES: dict[str, Modality] = {"text": Text(), "images": Images(), "prompts": Prompts()}
