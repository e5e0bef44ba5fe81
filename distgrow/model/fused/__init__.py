"""The functions of `model.plain`, fused for CPUs: each is one pass of Numba, forward and backward.

They take the same arguments as the plain ones, and tests compare the two.
"""

from distgrow.model.fused.attention import attend, attention_mask
from distgrow.model.fused.norm import add_norm
from distgrow.model.fused.paths import path_logits, path_sums

__all__ = ["add_norm", "attend", "attention_mask", "path_logits", "path_sums"]
