"""What each command does. `planning` checks a job before it starts, and `dispatch` runs it."""
