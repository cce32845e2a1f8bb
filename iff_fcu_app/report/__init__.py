"""What a person sees of a run. Reads the run folder only."""
