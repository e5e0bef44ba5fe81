"""The training function that every worker runs."""
