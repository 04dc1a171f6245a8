"""The pure functions that run on the device: prefill, the decode step, and chunks of steps."""
