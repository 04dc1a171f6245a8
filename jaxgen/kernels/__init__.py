"""`matmul` and `paged_attention`: an XLA reference for each, and back ends for CPU, GPU and TPU."""
