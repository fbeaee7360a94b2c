"""Conversations to tokens, each with the role of its turn."""
