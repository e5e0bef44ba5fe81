"""The partition, the sharded table, its scoring and top-k. The only place with collectives."""
