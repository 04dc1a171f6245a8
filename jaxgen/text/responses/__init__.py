"""Parses an assistant's response into its reasoning, its content and its tool calls."""
