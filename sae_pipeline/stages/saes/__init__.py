"""`saes/<name>`: a checkpoint that is trained here, or was trained elsewhere."""
