"""Starts and stops what a job runs on: the caller's own process, Flower on Ray, or real machines."""
