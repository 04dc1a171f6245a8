"""Beam search on the host. A batch has one number of beams, and a search's beams take pages of their own."""

import itertools
from collections.abc import Iterable, Iterator

from jaxgen.engine.longrope import RopeSwitch
from jaxgen.errors import JaxgenError
from jaxgen.planning.memory import MemoryPlan
from jaxgen.text.prompts import Prompt
from jaxgen.transforms.base import Request

_MAX_DEFERRED_REQUESTS = 1024


def get_max_search_length(prompt: Prompt, beam_count: int, plan: MemoryPlan, rope_switch: RopeSwitch) -> int:
    """Returns the length at which the beams fill the KV cache. A search cannot be recomputed part-way."""
    shared_pages = (len(prompt.token_ids) - 1) // plan.page_size
    own_pages = (plan.row_pages - shared_pages) // beam_count
    for pool in plan.bounded_pools:
        if pool.page_count < min(beam_count * pool.row_pages, plan.page_count):
            own_pages = min(own_pages, (pool.page_count - min(shared_pages, pool.row_pages)) // beam_count)
            own_pages *= not pool.retention.is_cumulative  # Its limit would fall within the first two pages.
    length = (shared_pages + own_pages) * plan.page_size
    if length <= prompt.length:
        raise JaxgenError(
            f"The cache cannot hold {beam_count} beams of {prompt.length:,} tokens. "
            "Lower `num_beams`, or raise `batch_size` or `cache_tokens`."
        )
    return rope_switch.limit_length(len(prompt.token_ids), min(length, plan.context_length))


def group_by_beams(requests: Iterable[Request]) -> Iterator[tuple[int, Iterator[Request]]]:
    """Yields groups of requests that can share a batch. Others are deferred until there are many."""

    def get_beams(request: Request) -> int:
        return request.config.num_beams

    def reorder_requests() -> Iterator[Request]:
        current, deferred = None, []
        for request in requests:
            current = current or get_beams(request)
            if get_beams(request) == current:
                yield request
                continue
            deferred.append(request)
            if len(deferred) == _MAX_DEFERRED_REQUESTS:
                yield from sorted(deferred, key=get_beams)
                current, deferred = max(map(get_beams, deferred)), []
        yield from sorted(deferred, key=get_beams)

    return itertools.groupby(reorder_requests(), get_beams)
