"""A site's side of training, unlearning and the audit: NumPyClients, with one procedure in each file."""
