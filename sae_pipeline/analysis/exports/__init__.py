"""Writing codes and checkpoints for other tools."""
