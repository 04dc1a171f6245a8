"""The automata of the running rows on the device. Only a new automaton is uploaded, and none ever moves."""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Int, UInt8

from jaxgen.sharding import put, sharding
from jaxgen.text.patterns.automaton import Automaton

_PAGE_SIZE = 256  # Words.
# The tables' shapes are part of a program, so they start large: enough for about a hundred real schemas.
_MIN_PAGE_COUNT, _MIN_MASK_COUNT = 16_384, 2048
_PAGES_PER_UPLOAD, _MASKS_PER_UPLOAD = 512, 64


class GrammarTables(NamedTuple):
    pages: Int[Array, "pages page_size"]  # The words of each automaton, contiguous. Page 0 is empty.
    masks: UInt8[Array, "masks bytes"]
    character_counts: UInt8[Array, "8*bytes"]


class TableAllocator:
    """Host state: the location of each automaton and mask. Instances are equal, so none keys a program."""

    def __init__(self) -> None:
        self._pages: dict[bytes, range] = {}
        self._mask_indices: dict[bytes, int] = {}
        self._page_count = self._mask_count = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableAllocator)

    def __hash__(self) -> int:
        return 0

    def get_offset(self, automaton: Automaton) -> int:
        return self._pages[automaton.key].start * _PAGE_SIZE

    def load_automata(
        self, tables: GrammarTables | None, automata: Mapping[bytes, Automaton], mesh: Mesh
    ) -> GrammarTables:
        """Returns tables that hold `automata`, and may evict any other. It consumes the old `tables`."""
        new_automata = [automaton for key, automaton in automata.items() if key not in self._pages]
        if tables and not new_automata:
            return tables
        new_masks = self._allocate_masks(automata)
        self._allocate_pages(automata, new_automata)
        example = new_automata[0]
        mask_size = len(next(iter(example.masks.values())))
        if tables is None:
            empty = np.zeros((0, _PAGE_SIZE), np.int32), np.zeros((0, mask_size), np.uint8)
            tables = GrammarTables(*put((*empty, example.character_counts), mesh))  # type: ignore[arg-type]

        page_indices = [index for automaton in new_automata for index in self._pages[automaton.key]]
        pages = np.concatenate([self._translate_words(automaton) for automaton in new_automata])
        mask_indices = [self._mask_indices[digest] for digest in new_masks]
        return tables._replace(
            pages=_upload_rows(tables.pages, self._page_count, page_indices, pages, _PAGES_PER_UPLOAD, mesh),
            masks=_upload_rows(
                tables.masks,
                self._mask_count,
                mask_indices,
                list(new_masks.values()),
                _MASKS_PER_UPLOAD,
                mesh,
            ),
        )

    def _allocate_masks(self, automata: Mapping[bytes, Automaton]) -> dict[bytes, np.ndarray]:
        """Returns the masks to upload."""
        masks = {digest: mask for automaton in automata.values() for digest, mask in automaton.masks.items()}
        if len(masks) > self._mask_count:
            self._mask_count = _choose_capacity(len(masks), _MIN_MASK_COUNT)
        indices = self._mask_indices = {
            digest: index for digest, index in self._mask_indices.items() if digest in masks
        }
        new_masks = {digest: mask for digest, mask in masks.items() if digest not in indices}
        free_indices = itertools.filterfalse(set(indices.values()).__contains__, itertools.count())
        indices.update(zip(new_masks, free_indices, strict=False))
        return new_masks

    def _allocate_pages(self, automata: Mapping[bytes, Automaton], new_automata: list[Automaton]) -> None:
        """First fit, largest first."""
        self._pages = {key: pages for key, pages in self._pages.items() if key in automata}
        used = [range(1), *sorted(self._pages.values(), key=lambda pages: pages.start)]
        gaps = [
            range(left.stop, right.start)
            for left, right in itertools.pairwise(used)
            if left.stop < right.start
        ]
        gaps.append(range(used[-1].stop, 2**31))
        for automaton in sorted(new_automata, key=_count_pages, reverse=True):
            count = _count_pages(automaton)
            index = next(index for index, gap in enumerate(gaps) if len(gap) >= count)
            self._pages[automaton.key], gaps[index] = gaps[index][:count], gaps[index][count:]
        if gaps[-1].start > self._page_count:
            self._page_count = _choose_capacity(gaps[-1].start, _MIN_PAGE_COUNT)

    def _translate_words(self, automaton: Automaton) -> np.ndarray:
        """Returns the pages of `automaton`, with the indices that its masks have on the device."""
        words = np.pad(automaton.words, (0, -len(automaton.words) % _PAGE_SIZE))
        indices = np.array([self._mask_indices[digest] for digest in automaton.masks])
        words[automaton.mask_fields] = indices[words[automaton.mask_fields]]
        return words.reshape(-1, _PAGE_SIZE)


def _count_pages(automaton: Automaton) -> int:
    return -(-len(automaton.words) // _PAGE_SIZE)


def _choose_capacity(count: int, minimum: int) -> int:
    """Leaves as much again free, so that later batches of the same job fit too."""
    return max(minimum, 1 << (2 * count - 1).bit_length())


def _upload_rows(
    table: Array,
    row_count: int,
    indices: list[int],
    rows: np.ndarray | list[np.ndarray],
    upload_size: int,
    mesh: Mesh | AbstractMesh,
) -> Array:
    """Grows `table` to `row_count` rows and writes `rows`, in uploads of one shape that need one program."""
    if isinstance(mesh, AbstractMesh):  # A dry run needs only the shape.
        shape = max(row_count, table.shape[0]), *table.shape[1:]
        return put(jax.ShapeDtypeStruct(shape, table.dtype), mesh)  # type: ignore[return-value]
    if len(table) < row_count:
        table = jax.jit(_pad_rows, static_argnums=1, out_shardings=sharding(mesh))(table, row_count)
    for start in range(0, len(indices), upload_size):
        count = min(upload_size, len(indices) - start)
        targets, values = (
            np.full(upload_size, row_count, np.int32),
            np.zeros((upload_size, table.shape[1]), table.dtype),
        )
        targets[:count], values[:count] = indices[start : start + count], rows[start : start + count]
        table = _write_rows(table, *put((targets, values), mesh))
    return table


def _pad_rows(table: Array, row_count: int) -> Array:
    return jnp.pad(table, ((0, row_count - len(table)), (0, 0)))


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(table: Array, indices: Int[Array, "rows"], rows: Array) -> Array:
    return table.at[indices].set(rows, mode="drop")
