"""The tasks of paged attention: FlashAttention's online softmax (Dao et al., 2022) over blocks of pages.

Phase 1 stores the keys and values. In phase 2, a task attends for one head of a tile of adjacent tokens.
Adjacent tokens that read the same page form a run, which reads it once. That covers a prompt's tokens,
draft tokens, beams and rows with a shared prefix alike.
"""

from typing import Any

from jaxgen.cache.paged import NO_PAGE
from jaxgen.kernels.cpu.compiler import HAS_AVX512, jit
from jaxgen.kernels.cpu.elementwise import compute_tanh, index_live_tokens
from jaxgen.kernels.cpu.memory import get_address, get_pointer
from jaxgen.kernels.cpu.microkernels import build_outer_product_kernel
from jaxgen.kernels.cpu.page_layout import KEYS, PAGE_SIZE, TILE_WIDTH, VALUES, Buffers, get_key_offset
from jaxgen.kernels.cpu.simd import (
    LANES,
    Pointer,
    absolute,
    exp,
    keep_lanes,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    select_less,
    splat,
    store,
)
from jaxgen.kernels.cpu.store_kernel import store_token, transform_head
from jaxgen.kernels.cpu.thread_pool import pack_task_counts
from jaxgen.kernels.softmax import MAX_VALID_MAGNITUDE, MIN_SCORE

TILE_QUERIES = 96
BLOCK_PAGES = 8
_BLOCK_KEYS = BLOCK_PAGES * PAGE_SIZE
_STORE_TASK_TOKENS = 8
_TASKS_PER_THREAD = 4
_TILE_ROWS = (12, 6, 4, 3, 2, 1) if HAS_AVX512 else (6, 4, 3, 2, 1)
_multiply_tile = build_outer_product_kernel(
    lambda _: [(rows, 2) for rows in _TILE_ROWS], TILE_WIDTH * 4 // 64
)
# The fields of a run.
_PAGE, _BLOCK_OFFSET, _FIRST_TOKEN, _TOKEN_COUNT, _KEY_COUNT = range(5)
_NAN, _INFINITY = float("nan"), float("inf")


def run_paged_attention(buffers: Buffers, phase: int, task: int, thread: int) -> int:
    if phase == 0:
        index_live_tokens(buffers.live_tokens, buffers.positions, 0)
    token_count, (_, head_count, group_size, _) = buffers.live_tokens[-1] + 0, buffers.outputs.shape
    thread_count, max_queries, _ = buffers.queries.shape
    tile_size = token_count * head_count // (_TASKS_PER_THREAD * thread_count)
    tile_size = max(min(tile_size, max_queries // max(group_size, 1)), 1)
    tile_count = -(-token_count // tile_size)
    if phase == 0:
        has_keys = buffers.heads.shape[2] > group_size
        return pack_task_counts(
            -(-token_count // _STORE_TASK_TOKENS) * has_keys, tile_count * head_count * (group_size > 0)
        )
    if phase == 1:
        for index in range(task * _STORE_TASK_TOKENS, min((task + 1) * _STORE_TASK_TOKENS, token_count)):
            store_token(buffers, buffers.live_tokens[index] + 0, thread)
    else:
        # A prompt's last tiles have the most work, so they go first.
        first = (tile_count - 1 - task % tile_count) * tile_size
        tokens = get_pointer(buffers.live_tokens, first)
        _attend_tile(buffers, tokens, min(tile_size, token_count - first), task // tile_count, thread)
    return 0


@jit
def _attend_tile(buffers: Buffers, tokens: Any, token_count: int, head: int, thread: int) -> None:
    (_, _, group_size, head_dim), width = buffers.outputs.shape, buffers.sums.shape[2]
    vector, first_key, last_key = get_pointer(buffers.vectors, thread), 2**40, 0
    has_sinks = len(buffers.sinks) > 0
    for index in range(token_count):
        token = tokens[index] + 0
        start, stop = _get_key_range(buffers, token)
        first_key, last_key = min(first_key, start), max(last_key, stop)
        for member in range(group_size):
            query = index * group_size + member
            transform_head(buffers, vector, token, head, member, buffers.query_norm)
            for column in range(0, width, LANES):
                scaled = load(vector + column, LANES) * buffers.scale[0]
                store(get_pointer(buffers.queries, (thread, query, column)), scaled, LANES)
                store(get_pointer(buffers.sums, (thread, query, column)), splat(0), LANES)
            # A sink counts as a first key, whose value is zero. The lanes of `totals` are summed.
            store(get_pointer(buffers.totals, (thread, query)), splat(has_sinks / LANES), LANES)
            sink = get_pointer(buffers.sinks, head)[member] if has_sinks else MIN_SCORE
            get_pointer(buffers.max_scores, thread)[query] = sink

    for block_start in range(first_key // _BLOCK_KEYS * _BLOCK_KEYS, last_key, _BLOCK_KEYS):
        run_count = _find_runs(buffers, tokens, token_count, block_start, thread)
        for part in range(2):
            _multiply_runs(buffers, run_count, part, head, thread)
            for index in range(token_count if part == KEYS else 0):
                _update_softmax(buffers, tokens[index] + 0, index * group_size, block_start, head, thread)

    for query in range(token_count * group_size):
        scale = splat(1) / reduce_sum(load(get_pointer(buffers.totals, (thread, query)), LANES))
        target = get_pointer(buffers.outputs, (tokens[query // group_size], head, query % group_size))
        for column in range(0, head_dim, LANES):  # As `softmax.decode_nans`.
            values = load(get_pointer(buffers.sums, (thread, query, column)), LANES) * scale
            store(
                target + column,
                select_less(absolute(values), MAX_VALID_MAGNITUDE, values, _NAN),
                head_dim - column,
            )


@jit
def _get_key_range(buffers: Buffers, token: int) -> tuple[int, int]:
    stop = min(get_pointer(buffers.key_counts, 0)[token], buffers.table.shape[1] * PAGE_SIZE)
    return max(get_pointer(buffers.positions, 0)[token] + 1 - buffers.window[0], 0), stop


@jit
def _find_runs(buffers: Buffers, tokens: Any, token_count: int, block_start: int, thread: int) -> int:
    """Lists the pages that the tile reads in this block, each with its run of tokens."""
    run_count, run = 0, get_pointer(buffers.runs, thread)
    for offset in range(0, _BLOCK_KEYS, PAGE_SIZE):
        page_start, previous_page = block_start + offset, -1
        for index in range(token_count):
            start, stop = _get_key_range(buffers, tokens[index] + 0)
            is_visible = page_start < stop and start < page_start + PAGE_SIZE
            page = _get_page(buffers, tokens[index] + 0, page_start) if is_visible else NO_PAGE
            if page >= len(
                buffers.pages
            ):  # A draft token can lie past its row's pages. Its output is unused.
                previous_page = -1
                continue
            if page != previous_page:
                run = get_pointer(buffers.runs, (thread, run_count))
                run[_PAGE], run[_BLOCK_OFFSET], run[_FIRST_TOKEN], run[_KEY_COUNT] = page, offset, index, 0
                run_count, previous_page = run_count + 1, page
            run[_TOKEN_COUNT] = index + 1 - run[_FIRST_TOKEN]
            run[_KEY_COUNT] = max(run[_KEY_COUNT], min(stop - page_start, PAGE_SIZE))
    return run_count


@jit
def _get_page(buffers: Buffers, token: int, key: int) -> int:
    row = get_pointer(buffers.rows, 0)[token]
    return get_pointer(buffers.table, row)[key // PAGE_SIZE]


@jit
def _multiply_runs(buffers: Buffers, run_count: int, part: int, head: int, thread: int) -> None:
    """Multiplies the queries by the keys into `scores`, or the weights by the values into `sums`."""
    group_size, width, packing = buffers.outputs.shape[2], buffers.sums.shape[2], 4 // buffers.pages.itemsize
    value_part = buffers.pages.shape[2] - 1
    for index in range(run_count):
        run = get_pointer(buffers.runs, (thread, index))
        query, offset = run[_FIRST_TOKEN] * group_size, run[_BLOCK_OFFSET]
        if part == KEYS:
            left, left_stride = get_pointer(buffers.queries, (thread, query)), width
            result, result_stride = get_pointer(buffers.scores, (thread, query, offset)), _BLOCK_KEYS
            column_count, depth = run[_KEY_COUNT] + 0, width // packing
            column_stride, depth_stride = width, TILE_WIDTH * packing
        else:
            left, left_stride = get_pointer(buffers.weights, (thread, query, offset)), _BLOCK_KEYS
            result, result_stride = get_pointer(buffers.sums, (thread, query)), width
            column_count, depth = width, -(-run[_KEY_COUNT] // packing)
            column_stride, depth_stride = packing, width * packing
        right = get_pointer(buffers.pages, (run[_PAGE], head, min(part, value_part)))
        if part == KEYS:
            right = _get_keys(right, buffers.latent_keys, thread)
        # Pages are scattered in memory, so the hardware cannot predict the next one.
        is_last = index + 1 == run_count
        next_page = get_pointer(buffers.runs, (thread, 0 if is_last else index + 1))[_PAGE]
        next_part = value_part if is_last else min(part, value_part)
        prefetch = get_address(get_pointer(buffers.pages, (next_page, head, next_part)))

        row, row_count = 0, run[_TOKEN_COUNT] * group_size
        for tile_rows in _TILE_ROWS:
            while row + tile_rows <= row_count:
                for column in range(0, column_count, TILE_WIDTH):
                    _multiply_tile(
                        (tile_rows, 2),
                        (left + row * left_stride, left_stride),
                        (right + column * column_stride, depth_stride, LANES * packing),
                        (result + (row * result_stride + column), result_stride),
                        depth,
                        part == VALUES,
                        (prefetch + 4 * column * depth, 4 * TILE_WIDTH),
                    )
                row += tile_rows


@jit
def _get_keys(stored: Pointer, scratch: Any, thread: int) -> Pointer:
    """Returns a page's keys. For a latent, it transposes the `stored` values into `scratch`."""
    if scratch.ndim == 2:  # Known at compile time, so that other models do not build the rest.
        return stored
    keys, width, packing = get_pointer(scratch, thread), scratch.shape[2], 4 // scratch.itemsize
    for slot in range(PAGE_SIZE):
        source = stored + (slot // packing * packing * width + slot % packing)
        for column in range(0, width, packing):
            for lane in range(packing):
                keys[get_key_offset(slot, column, width, packing) + lane] = source[(column + lane) * packing]
    for index in range(0, PAGE_SIZE * width, LANES):  # As in `softmax.encode_nans`, an invalid key is zero.
        vector = load(keys + index, LANES)
        store(keys + index, select_less(absolute(vector), MAX_VALID_MAGNITUDE, vector, 0), LANES)
    return keys


@jit
def _update_softmax(
    buffers: Buffers, token: int, first_query: int, block_start: int, head: int, thread: int
) -> None:
    """Turns a token's scores in this block into weights, and rescales its sums to the new maximum."""
    start, stop = _get_key_range(buffers, token)
    start, stop = max(start - block_start, 0), min(stop - block_start, _BLOCK_KEYS)
    if start >= stop:
        return
    first, last = start // PAGE_SIZE * PAGE_SIZE, -(-stop // PAGE_SIZE) * PAGE_SIZE
    is_quantised, softcap, reach = (
        buffers.pages.itemsize == 1,
        buffers.softcap[0],
        buffers.relative_bias.shape[1] // 2,
    )

    for query in range(first_query, first_query + buffers.outputs.shape[2]):
        scores, weights = (
            get_pointer(buffers.scores, (thread, query)),
            get_pointer(buffers.weights, (thread, query)),
        )
        if is_quantised or softcap:
            for key in range(first, last, LANES):
                values = load(scores + key, LANES)
                if is_quantised:
                    values *= _load_scales(buffers, token, block_start + key, head, KEYS)
                store(scores + key, softcap * compute_tanh(values / softcap) if softcap else values, LANES)
        if reach:
            bias, distance = (
                get_pointer(buffers.relative_bias, (head, reach)),
                buffers.positions[token] - block_start,
            )
            for key in range(start, stop):
                scores[key] += bias[max(min(distance - key, reach), -reach)]

        max_score = get_pointer(buffers.max_scores, (thread, query))
        old_max = largest = splat(max_score[0])
        for key in range(first, last, LANES):
            values = load(scores + key, LANES)
            if key < start or key + LANES > stop:
                values = keep_lanes(values, start - key, stop - key, -_INFINITY)
                store(scores + key, values, LANES)
            largest = maximum(largest, values)
        max_score[0] = reduce_max(largest)
        new_max = splat(max_score[0])

        correction, totals = exp(old_max - new_max), get_pointer(buffers.totals, (thread, query))
        total = load(totals, LANES) * correction
        for key in range(first, last, LANES):
            values = exp(load(scores + key, LANES) - new_max)
            total += values
            if is_quantised:
                scales = _load_scales(buffers, token, block_start + key, head, VALUES)
                values *= keep_lanes(scales, start - key, stop - key, 0)
            store(weights + key, values, LANES)
        store(totals, total, LANES)
        sums = get_pointer(buffers.sums, (thread, query))
        for column in range(0, buffers.sums.shape[2], LANES):
            store(sums + column, load(sums + column, LANES) * correction, LANES)


@jit
def _load_scales(buffers: Buffers, token: int, key: int, head: int, part: int) -> Any:
    scales = buffers.scales
    page = min(_get_page(buffers, token, key), len(scales) - 1)
    vector = load(get_pointer(scales, (page, head, min(part, scales.shape[2] - 1), key % PAGE_SIZE)), LANES)
    # A latent's keys share the scales of its values, which are huge for an invalid token.
    return select_less(vector, MAX_VALID_MAGNITUDE, vector, 0) if part == KEYS else vector
