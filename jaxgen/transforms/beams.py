"""The options of a beam search. `decode.beams` implements it."""

from typing import Any, Self

from jaxgen.transforms.base import Request, static
from jaxgen.transforms.sampling import Greedy


class BeamSearch(Greedy):
    internal_reports = ("score",)
    beams: int = static(2)
    candidates: int = static(4)  # At least `beams` remain if every EOS is among them.

    @classmethod
    def create_for(cls, request: Request) -> Self | None:
        beams, eos_count = request.config.num_beams, len(request.config.eos_token_id or ())
        return cls(beams, beams * max(2, 1 + eos_count)) if beams > 1 else None

    def options(self, request: Request) -> dict[str, Any]:
        config = request.config
        limit = min(request.max_new_tokens, request.max_length - request.prompt.length)
        return {
            "length_penalty": config.length_penalty,
            "early_stopping": config.early_stopping is True,
            # The length that bounds the best running beam's score. 0 means its current length.
            "bound_length": limit if config.early_stopping == "never" and config.length_penalty > 0 else 0,
        }
