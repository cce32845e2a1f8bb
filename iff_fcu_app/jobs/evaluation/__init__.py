"""The command `evaluate`, which scores a model at the sites or on an outside table."""
