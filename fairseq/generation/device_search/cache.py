"""The search's device memory: slots, and a pool of pages for keys and values. Both grow with demand."""

import numpy as np
import torch

from fairseq.ops.beam_state import PAGE_SIZE, BeamState
from fairseq.ops.transfer import to_device
from fairseq.utils.ragged import compute_positions

_MIN_SLOTS, _MIN_LENGTH, _MIN_PAGES = 16, 256, 256
_POOL_MEMORY_SHARE = 0.6  # of the free memory, when the pool grows
_INTERPRETER_MEMORY = 1 << 30


def get_free_memory(device: torch.device) -> int:
    """In bytes."""
    if device.type != "cuda":
        return _INTERPRETER_MEMORY
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def count_pages[Count: (int, np.ndarray)](row_count: Count) -> Count:
    return (row_count + PAGE_SIZE - 1) // PAGE_SIZE


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class SearchCache:
    """Slot 0 and page 0 are never allocated: padding rows use them."""

    def __init__(self, beam: int, layer_count: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.beam, self.device = beam, device
        self.state = BeamState.allocate(0, beam, 0, 0, device)
        self.pool = torch.empty(layer_count, PAGE_SIZE, 2 * width, dtype=dtype, device=device)
        self.version = object()  # replaced with any tensor, so that graphs are captured again
        self.free_slots: list[int] = []
        self.page_counts = np.zeros(1, np.int64)  # by slot
        self._page_table = np.zeros((1, 0), np.int32)  # the host's copy
        self._free_pages = np.empty(0, np.int32)
        self._is_pool_full = False

    @property
    def slot_count(self) -> int:
        return len(self.page_counts) - 1

    @property
    def page_count(self) -> int:
        return self.pool.shape[1] // PAGE_SIZE - 1

    def reserve_slots(self, slot_count: int, max_position: int, source_length: int) -> None:
        """Make room for `slot_count` sentences of these sizes. Sentences in progress continue."""
        old_length, old_width = self.state.prefixes.shape[1], self._page_table.shape[1]
        length = max(_round_up_to_power_of_two(max_position + 2), _MIN_LENGTH, old_length)
        width = count_pages(max(_round_up_to_power_of_two(source_length), length)) + count_pages(length * self.beam)
        width, slot_count = max(width, old_width), max(_round_up_to_power_of_two(slot_count), _MIN_SLOTS)
        added = max(slot_count - self.slot_count, 0)
        if (added, length, width) == (0, old_length, old_width):
            return
        state = BeamState.allocate(self.slot_count + added, self.beam, length, width, self.device)
        state.copy_from(self.state)
        self.state, self.version = state, object()
        self.free_slots += range(self.slot_count + added, self.slot_count, -1)
        self.page_counts = np.pad(self.page_counts, (0, added))
        self._page_table = np.pad(self._page_table, ((0, added), (0, width - old_width)))

    def reserve_pages(self, page_count: int, required_count: int = 0) -> None:
        """Grow the pool towards `page_count` as far as free memory allows, and to `required_count` in any case."""
        if page_count <= self.page_count or (self._is_pool_full and required_count <= self.page_count):
            return
        requested = max(_round_up_to_power_of_two(page_count), _MIN_PAGES)
        affordable = int(_POOL_MEMORY_SHARE * get_free_memory(self.device)) // self.pool[:, :PAGE_SIZE].nbytes
        new_count = max(min(requested, affordable), required_count)
        self._is_pool_full = new_count < requested
        if new_count > self.page_count:
            pool = self.pool.new_empty(len(self.pool), (new_count + 1) * PAGE_SIZE, self.pool.shape[2])
            pool[:, : self.pool.shape[1]] = self.pool
            self._free_pages = np.append(np.arange(new_count, self.page_count, -1, dtype=np.int32), self._free_pages)
            self.pool, self.version = pool, object()

    def allocate_pages(self, slots: np.ndarray, page_counts: np.ndarray) -> None:
        """Bring each slot to its count. The caller has checked that enough pages are free."""
        added = np.maximum(page_counts - self.page_counts[slots], 0)
        if not (total := int(added.sum())):
            return
        rows = slots.repeat(added)
        columns = self.page_counts[rows] + compute_positions(added)
        self._page_table[rows, columns] = pages = self._free_pages[-total:]
        self._free_pages = self._free_pages[:-total]
        self.page_counts[slots] += added
        entries = to_device(rows * self._page_table.shape[1] + columns, self.device)
        self.state.page_table.view(-1).index_copy_(0, entries, to_device(pages, self.device))

    def get_pool_rows(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The rows of the pool that hold these source positions."""
        return self._page_table[slots, positions // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + positions % PAGE_SIZE

    def release(self, slots: np.ndarray) -> None:
        is_allocated = np.arange(self._page_table.shape[1]) < self.page_counts[slots, None]
        self._free_pages = np.append(self._free_pages, self._page_table[slots][is_allocated])
        self.page_counts[slots] = 0
        self.free_slots += slots.tolist()
