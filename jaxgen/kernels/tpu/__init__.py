"""TPU back ends."""
