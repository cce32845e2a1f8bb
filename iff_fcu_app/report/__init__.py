"""What a person reads: terminal tables, progress, exported tables and the HTML report."""
