"""OpenAI's batch format, with vLLM's extra parameters."""

from jaxgen.jobs.openai.body import is_batch_file

__all__ = ["is_batch_file"]
