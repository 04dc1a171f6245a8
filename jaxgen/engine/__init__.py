"""Continuous batching: the scheduler, the KV cache and the model runner."""
