"""The site side: NumPyClients, one local procedure a file."""
