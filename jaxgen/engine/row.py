"""The host's state of one request in the engine."""

import hashlib
from dataclasses import dataclass, field

from jaxgen.decode.step import CHUNK_STEPS
from jaxgen.engine.block_allocator import Page
from jaxgen.engine.longrope import RopeSwitch
from jaxgen.text.prompts import EMBEDDED, Prompt
from jaxgen.transforms.base import Request


@dataclass(eq=False)
class Row:
    request: Request
    tokens: list[int]  # The prompt, and what has been generated so far.
    short_context: int | None = None
    max_draft_count: int = 0
    notes: dict[str, list] = field(default_factory=dict)  # One entry for each token after the given ones.
    prompt_length: int | None = None  # With the tokens that healing added, once the row has run.
    discarded_length: int = 0  # The `max_stored_length` at which a search last had to start over.
    # These hold from admission until the row ends or is preempted.
    block_tables: list[list[Page]] = field(default_factory=list)  # One for each beam.
    encoder_pages: list[Page] = field(default_factory=list)
    admitted_length: int = 0
    has_device_state: bool = False

    @property
    def beams(self) -> int:
        return self.request.config.num_beams

    @property
    def source(self) -> Prompt | None:
        return self.request.prompt.source

    @property
    def max_stored_length(self) -> int:
        """The most tokens that the row can have in the KV cache by the end of the next decode chunk."""
        prompt = self.request.prompt
        limit = (
            len(prompt.token_ids)
            + len(prompt.healed_bytes)
            + len(prompt.pending_choices)
            + self.request.max_new_tokens
        )
        return min(len(self.tokens) + CHUNK_STEPS + self.max_draft_count, limit, self.request.max_length) - 1

    @property
    def decode_positions(self) -> range:
        """The positions that the next decode chunk may store."""
        return range(len(self.tokens) - 1, self.max_stored_length)

    @property
    def min_buffer_length(self) -> int:
        """A row ends when its buffer is full, so that must not happen before the end of the context."""
        return min(self.max_stored_length + 2, self.request.max_length)

    @property
    def max_cached_length(self) -> int:
        """How many of its tokens may come from the prefix cache, without a forward pass."""
        return len(self.tokens) - 1

    @property
    def max_step_count(self) -> int:
        """The steps of the next decode chunk, unless the row must be recomputed sooner."""
        length = len(self.tokens)
        return (
            RopeSwitch(self.short_context).limit_length(self.admitted_length, length + CHUNK_STEPS) - length
        )

    def compute_prefix_keys(self) -> list[int]:
        """Returns a number for each token to store. Rows whose numbers start alike can share those pages."""
        keys, embeddings = self.tokens[:-1], self.request.prompt.embeddings
        if embeddings is not None:
            keys = [
                -_hash_bytes(embeddings[index].tobytes()) if key == EMBEDDED else key
                for index, key in enumerate(keys)
            ]
        is_long = RopeSwitch(self.short_context).is_past(len(self.tokens))
        if keys and (is_long or self.source):
            keys[0] = -_hash_bytes(repr((keys[0], is_long, self.source and self.source.fingerprint)).encode())
        return keys

    def discard_device_state(self) -> None:
        """A row is rebuilt from its tokens. A search has more state than those, so it starts over."""
        self.has_device_state = False
        if self.beams > 1:
            self.discarded_length = max(self.discarded_length, self.max_stored_length)
            self.tokens = list(self.request.prompt.token_ids)


def _hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest())
