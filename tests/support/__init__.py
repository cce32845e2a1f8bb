"""What the tests share: tiny settings, generated data, test hosts and plain PyTorch references."""
