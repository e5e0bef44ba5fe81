"""Sweeps: their spaces, their record of trials, and their choice of what to try next."""
