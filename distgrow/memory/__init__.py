"""The transition memory: counts of what follows what, and a gate that weighs them against the network."""
