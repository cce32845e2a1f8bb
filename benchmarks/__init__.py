"""The programs that measure what docs/benchmarks.md reports. Run each from the project's root."""
