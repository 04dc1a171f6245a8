"""Records the outputs of transformers, PEFT and lm-evaluation-harness that the tests compare with."""
