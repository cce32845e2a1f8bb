"""The tasks, as far as NumPy serves: what an image's target is, and how a model's answers are scored."""
