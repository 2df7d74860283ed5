"""`MemoryGuard`: notices that dynamic tables are outgrowing their memory, while a save can run."""

import math
from collections.abc import Collection
from pathlib import Path

import psutil

from torchest.nn.dynamic.dynamic_table import DynamicTable

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASKED_EVERY_BYTES = 2**24
_RESERVE_BYTES, _RESERVE_SHARE = 2**28, 0.1  # for a save, and for the tables' indexes to grow


class MemoryGuard:
    """Watches the `tables` of one process, which may take `limit` bytes together."""

    def __init__(self, tables: Collection[DynamicTable], limit: int | None) -> None:
        self._tables, self._limit = tables, limit or math.inf
        self._last = self._asked_at = self._nbytes()

    def overflow(self) -> str | None:
        """Call it after each step. It says why the job must stop, if it must."""
        before, size = self._last, self._nbytes()
        self._last = size
        if size + 2 * (size - before) > self._limit:
            return self._describe(f"max_table_bytes is {self._limit:,}", "Raise that limit")
        if size > self._asked_at + _ASKED_EVERY_BYTES:
            self._asked_at = size
            if (free := free_bytes()) < _RESERVE_BYTES + _RESERVE_SHARE * size:
                return self._describe(f"only {free:,} bytes of memory are free", "Add memory")
        return None

    def _nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables)

    def _describe(self, cause: str, fix: str) -> str:
        largest = max(self._tables, key=lambda table: table.nbytes)
        return (
            f"Training has stopped because {largest.name} is outgrowing its memory. In one "
            f"process it has {len(largest.rows):,} rows and {len(largest.counts):,} counted ids, "
            f"all dynamic tables take {self._last:,} bytes, and {cause}. {fix}, use more "
            "parameter servers, or give the table max_rows or steps_to_live. The job then goes on "
            "from its last checkpoint."
        )


def free_bytes() -> int:
    """How much more memory this process can take, on its machine and in its container."""
    texts = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    own = psutil.Process().memory_info().rss
    left = [int(text) - own for text in texts if text != "max"]
    return min([psutil.virtual_memory().available, *left])
