"""The server's side of training and unlearning: Flower Strategies, with one method in each file."""
