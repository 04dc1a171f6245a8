"""Jobs: a config and a file of prompts in, a file of completions out."""
