"""Compiles a JSON Schema: `parser` reads it, `solver` removes its combinators, `builder` emits a fragment."""
