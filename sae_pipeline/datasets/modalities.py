"""The modality of each kind of dataset."""

from sae_pipeline.datasets.chat.modality import Chat
from sae_pipeline.datasets.images.modality import Images
from sae_pipeline.datasets.modality import Modality
from sae_pipeline.datasets.text.modality import Text
from sae_pipeline.datasets.text.prompts import Prompts

MODALITIES: dict[str, Modality] = {"text": Text(), "chat": Chat(), "images": Images(), "prompts": Prompts()}
