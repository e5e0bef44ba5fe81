"""DCDR: reranking short lists by discrete conditional diffusion."""
