"""`plain`'s functions for CPUs, each one pass of Numba over its tensors, forward and backward."""

from distgrow.model.fused.attention import attend, visibility
from distgrow.model.fused.norm import add_norm
from distgrow.model.fused.paths import path_logits, path_sums

__all__ = ["add_norm", "attend", "path_logits", "path_sums", "visibility"]
