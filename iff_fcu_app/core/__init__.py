"""Tensor code, the run folder and the message schema."""
