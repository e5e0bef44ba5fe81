"""Paths, atomic writes, locks, files of tensors, the layout of a run, and migrations."""
