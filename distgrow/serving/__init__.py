"""An HTTP service for a trained run.

A request goes from `app` through the `batcher` to the `handler`, which passes it to the same
`retrieval.pipeline` that answers Python callers.
"""
