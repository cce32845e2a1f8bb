"""The probes of forgetting, the rule that judges each one, and the verdict that combines them."""
