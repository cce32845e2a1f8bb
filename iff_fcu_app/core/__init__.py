"""What is stored or sent: the settings, the records, the messages and, in `store`, the run folder."""
