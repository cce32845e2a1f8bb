"""Checks a job against its settings, its data and its run folder, and finds what is left to do."""
