"""`Dataset.ignore_errors`."""

import dataclasses
import logging
from dataclasses import dataclass, field

import numpy as np

from torchest.core.errors import ClusterError, ConfigError, ConfigTypeError, InputError
from torchest.core.outages import is_outage
from torchest.data.stream import Blocks, Cursor, Mark, Pass, Transformed

logger = logging.getLogger("torchest.data")

MAX_FAILURES_IN_A_ROW = 10_000  # without max_errors, this many mean that nothing will succeed
_NOT_OF_THE_ELEMENT = (
    ClusterError,
    ConfigError,
    ConfigTypeError,
    ConnectionError,
    ImportError,
    MemoryError,
    TimeoutError,
)
_LOGGED = 10  # after these, only the 100th, the 1,000th and so on are logged


@dataclass(frozen=True, eq=False)
class WithoutErrors(Transformed):
    """Leaves out the elements that have failed, and counts them."""

    max_errors: int | None = field(repr=False)  # a job that has hit it may go on with a higher one

    is_elementwise = True

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        seen, skipped, streak, state = mark or (0, 0, 0, None)
        error, last_failed = None, seen - 1
        for start, block in Cursor(
            self.before, dataclasses.replace(pass_, tolerant=True), state
        ).rest():
            own, failures = (seen, skipped, streak, start), block.failures()
            is_good = np.ones(len(block), bool)
            for at, error in failures.items():
                streak = streak + 1 if seen + at == last_failed + 1 else 1
                skipped, last_failed, is_good[at] = skipped + 1, seen + at, False
                if refusal := self._refusal(error, skipped, streak):
                    yield own, block[:at][is_good[:at]]
                    raise refusal from (error if refusal is not error else error.__cause__)
                if pass_.logs and (skipped <= _LOGGED or str(skipped).rstrip("0") == "1"):
                    logger.warning(
                        "ignore_errors has skipped %s, the latest for %s: %s",
                        *(self._counted(skipped), type(error).__name__, error),
                    )
            yield own, block[is_good] if failures else block
            seen += len(block)
            streak *= last_failed == seen - 1
        if skipped and skipped == seen > 1:
            raise InputError(f"All {self._counted(seen)} failed. {_NOT_DAMAGE}") from error
        if skipped and pass_.logs:
            logger.warning(
                "ignore_errors skipped %s of %d in this pass.", self._counted(skipped), seen
            )

    def _refusal(self, error: Exception, skipped: int, streak: int) -> Exception | None:
        """The error that ends the pass, if this one may not be skipped."""
        if isinstance(error, _NOT_OF_THE_ELEMENT) or is_outage(error, "/"):
            return error
        if self.max_errors is not None and skipped > self.max_errors:
            return InputError(
                f"{self._counted(skipped)} have failed, but max_errors is {self.max_errors}. "
                f"Correct the data, or raise it. The latest was {type(error).__name__}: {error}"
            )
        if self.max_errors is None and streak >= MAX_FAILURES_IN_A_ROW:
            return InputError(f"{self._counted(streak)} in a row have failed. {_NOT_DAMAGE}")
        return None

    def _counted(self, count: int) -> str:
        one, many = ("batch", "batches") if self.batched else ("element", "elements")
        return f"{count:,} {one if count == 1 else many}"


_NOT_DAMAGE = "That points to the code or the options rather than to the data: see the error above."
