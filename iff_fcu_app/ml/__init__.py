"""The PyTorch code: models, batches, the training step and, in `unlearning`, the methods' maths."""
