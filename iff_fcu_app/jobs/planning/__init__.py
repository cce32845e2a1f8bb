"""Checks a job against its settings, its data and its run folder, and finds the steps that it needs."""
