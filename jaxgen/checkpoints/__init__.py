"""Reads and writes checkpoints: their files, weights, LoRA adapters and quantisation."""
