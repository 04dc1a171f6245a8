"""Flax NNX layers, one small file a model family, and the checkpoint loader."""
