"""The accelerator benchmark. It needs no network: weights are random, and prompts are token ids."""
