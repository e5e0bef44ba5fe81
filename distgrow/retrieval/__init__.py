"""The recommender: its training task, defaults, continued training, inference and evaluation."""
