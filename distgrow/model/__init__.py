"""The encoder and the heads. They read as single-device code."""
