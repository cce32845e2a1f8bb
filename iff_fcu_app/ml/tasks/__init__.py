"""The tasks, as far as they need PyTorch: their networks, losses and predictions."""
