"""A job on several hosts: coordination, consistency checks, graceful shutdown and independent shards."""
