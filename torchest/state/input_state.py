"""How far a job has read in its input, as a checkpoint stores it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ShardCursor:
    """How far one reader has come in a pass.

    Attributes:
        batch: The first batch that has not been trained on.
        done: Later batches that have, which happens only with asynchronous workers.
        state: The input's own state at `batch`, if it has any.
        fingerprint: See `Source.fingerprint`.
        identity: See `Source.identity`.
        probe: The epoch, the position and the checksum of a batch next to this place.
    """

    batch: int = 0
    done: list[int] = field(default_factory=list)
    state: Any = None
    fingerprint: Any = None
    identity: str | None = None
    probe: tuple[int, int, tuple[int, int]] | None = None

    def __post_init__(self) -> None:
        if self.probe is not None:  # JSON turns the tuples of an iterator's state into lists
            epoch, position, (parts, checksum) = self.probe
            self.probe = epoch, position, (parts, checksum)


@dataclass
class InputState:
    """How far a job has come in its input. It has one place per shard, or one for all replicas.

    `insisted` is not saved. It says that the user has asked to go on from here, even in other data.
    """

    epoch: int = 0
    sharded: bool = False
    cursors: list[ShardCursor] = field(default_factory=list)
    insisted: bool = False

    def to_state(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        cursors = [vars(cursor) for cursor in self.cursors]
        return {"epoch": self.epoch, "sharded": self.sharded, "places": cursors}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "InputState":
        """The reverse of `to_state`."""
        return cls(
            state["epoch"], state["sharded"], [ShardCursor(**cursor) for cursor in state["places"]]
        )

    @property
    def is_mid_pass(self) -> bool:
        """Whether any of the pass `epoch` has been read."""
        return any(cursor.batch or cursor.done for cursor in self.cursors)

    @property
    def ended_epoch(self) -> int | None:
        """The number of complete passes, or None in the middle of one."""
        return None if self.is_mid_pass else self.epoch
