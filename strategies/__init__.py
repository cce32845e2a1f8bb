"""The server side: Flower Strategies, one method a file, and the federation that they speak to."""
