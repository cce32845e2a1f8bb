"""From measures to verdicts. docs/audit.md gives the rules."""
