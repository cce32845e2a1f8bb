"""Does the work of each command. `planning` checks a job before it starts, and `dispatch` runs it."""
