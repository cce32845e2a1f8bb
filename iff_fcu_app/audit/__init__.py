"""Canaries, probes of forgetting, the basis of a removal, and the verdict."""
