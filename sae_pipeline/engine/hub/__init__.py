"""Models, tokenizers and checkpoints that come from the Hugging Face hub, or from a folder in its layout."""
