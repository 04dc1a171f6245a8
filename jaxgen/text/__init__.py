"""Host only: token bytes, prompt encoding and output text."""
