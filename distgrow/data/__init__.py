"""From a log to ids, a split and batches."""
