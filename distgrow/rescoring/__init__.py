"""The docs' transition memory: co-occurrence counts, a shortlist, and a gate that rescores it."""
