"""Text files to windows of tokens, and prompt files to lines."""
