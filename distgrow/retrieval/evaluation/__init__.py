"""Metrics on held-out events, and the baselines that stand beside them."""
