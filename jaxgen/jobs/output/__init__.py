"""A job's output: records, the parts and manifest that make it resumable, and the final merge."""
