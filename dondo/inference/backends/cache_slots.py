"""Cache slots: a backend owns the cache storage of all its streams, and each stream holds a handle to one slot."""

import threading
import weakref

from dondo.errors import DondoError


class SlotPool:
    """Allocates the slot indices of caches of one size. A backend's subclass holds the storage.

    A cache is the language prefix (attention sinks) and the most recent `left_frames` feature frames.

    Attributes:
        capacity: The number of slots that have storage.
        lock: Held while the storage grows. A backend holds it while a step uses storage that slots share.
        max_batch_size: The maximum number of slots in one `Backend.step`.
    """

    max_batch_size = 64

    def __init__(self, prefix_frames: int, left_frames: int) -> None:
        self.prefix_frames, self.left_frames = prefix_frames, left_frames
        self.capacity = 0
        self.lock = threading.RLock()
        self._free_indices: list[int] = []

    @property
    def used_count(self) -> int:
        return self.capacity - len(self._free_indices)

    def allocate_slot(self) -> "CacheSlot":
        """Return an empty slot. If none is free, the storage grows by half, or by less if memory is short.

        Raises:
            DondoError: If there is no memory for one more slot.
        """
        with self.lock:
            increment = self.capacity // 2 + 1
            while not self._free_indices:
                try:
                    self.reserve_slots(self.capacity + increment)
                except DondoError:
                    if not (increment := increment // 2):
                        raise
            return CacheSlot(self, self._free_indices.pop())

    def reserve_slots(self, capacity: int) -> None:
        """Grow the storage to at least `capacity` slots."""
        with self.lock:
            if capacity > self.capacity:
                self.resize_storage(capacity)
                self._free_indices[:0] = reversed(range(self.capacity, capacity))
                self.capacity = capacity

    def release_index(self, index: int) -> None:
        """Called once for each slot. It takes no lock, because the garbage collector can call it on any thread."""
        self._free_indices.append(index)

    def resize_storage(self, capacity: int) -> None:
        """Provide storage for `capacity` slots, and keep the contents of the first `self.capacity`.

        Raises:
            DondoError: If there is not enough memory. The existing slots must remain valid.
        """
        raise NotImplementedError


class CacheSlot:
    """A stream's handle to its cache. `close`, or garbage collection, returns the slot to its pool.

    Attributes:
        frame_count: The feature frames committed so far, including the prefix and evicted frames. At 0 the cache is
            empty, whatever an earlier stream left in the storage.
    """

    def __init__(self, pool: SlotPool, index: int) -> None:
        self.pool, self.index = pool, index
        self.frame_count = 0
        self._finalizer = weakref.finalize(self, pool.release_index, index)

    def close(self) -> None:
        self._finalizer()
