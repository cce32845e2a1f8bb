"""The server side: Flower Strategies, one method a file."""
