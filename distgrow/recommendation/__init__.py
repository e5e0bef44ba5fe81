"""Top-k lists from a trained run."""
