"""The inputs, the encoder and the heads. They read as single-device code: `embedding` does the routing."""
