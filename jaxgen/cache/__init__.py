"""What a forward pass receives: packed tokens, the paged KV cache and its block tables."""
