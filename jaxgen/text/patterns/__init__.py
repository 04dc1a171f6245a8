"""Turns `choices`, `regex` and `json_schema` into automata over a vocabulary."""
