"""The run folder on disk: its manifest, its checkpoints, its requests and the training's history."""
