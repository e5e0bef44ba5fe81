"""An HTTP service for a trained run."""
