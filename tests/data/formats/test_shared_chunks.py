"""Replicas on one machine decode each Parquet chunk once, and never depend on one another."""

import contextlib
import multiprocessing
import os
import secrets
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.cluster import DEADLINE
from torchest.core.errors import RecordError
from torchest.data import Dataset
from torchest.data.formats import parquet_reader, shared_chunks
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.shared_chunks import SharedChunks
from torchest.data.open_source import open_source
from torchest.data.source import Partition, ReadRequest

CHUNKS, CHUNK_ROWS = 60, 10
ROWS = [
    {"id": n, "name": f"é{n}", "code": "x" * (n % 3), "tags": ["t"] * (n % 4)}
    for n in range(CHUNKS * CHUNK_ROWS)
]


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", CHUNK_ROWS)
    return tmp_path / "a.parquet"


def plain(batch):
    columns = {n: own if isinstance(own, list) else own.tolist() for n, own in batch.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Replica:
    """Loads the chunks of a file when it is told to, and counts those that it decodes."""

    def __init__(self, path, name, **options):
        reader = Dataset.from_parquet(path, **options).pipeline.stream.reader
        self.decoded, self.shared, own_chunks = 0, SharedChunks(name), reader.chunks

        def counted(chunk):
            def load(*span):
                self.decoded += 1
                return chunk.load(*span)

            return chunk._replace(load=load)

        reader.chunks = lambda *arguments: map(counted, own_chunks(*arguments))
        self._chunks = self.shared.chunks(reader, reader.files[0], FilePosition())

    def read(self, count=1):
        rows = []
        for _ in range(count):
            chunk = next(self._chunks)
            rows += plain(chunk.load(0, chunk.size).batches([0, chunk.size])[0])
        return rows


@pytest.fixture
def name():
    return secrets.token_hex(8)


@pytest.fixture
def replica(path, name, monkeypatch):
    """Makes replicas in this process. They cannot wait for one another, so they do not try."""
    monkeypatch.setattr(shared_chunks, "_MOST_PATIENCE_SECS", 0)
    with contextlib.ExitStack() as stack:

        def make(**options):
            stack.callback((own := Replica(path, name, **options)).shared.close)
            return own

        yield make


def in_step(replicas, count):
    found = [[] for _ in replicas]
    for _ in range(count):
        for rows, own in zip(found, replicas, strict=True):
            rows += own.read()
    return found


def test_followers_decode_nothing_once_they_are_admitted(replica):
    replicas = [replica() for _ in range(3)]
    assert in_step(replicas, CHUNKS) == [ROWS] * 3
    assert [own.decoded for own in replicas] == [CHUNKS, 1, 1]


def test_a_follower_that_falls_behind_decodes_what_it_has_missed(replica):
    leader, follower = replica(), replica()
    _, rows = in_step([leader, follower], 2)
    leader.read(48)
    rows += follower.read(48)
    missed = follower.decoded
    rows += in_step([leader, follower], 10)[1]
    assert rows == ROWS
    assert 1 < missed == follower.decoded < 48


def test_a_follower_that_runs_ahead_follows_again_when_the_leader_has_caught_up(replica):
    leader, follower = replica(), replica()
    leader.read(1)
    rows = follower.read(10)
    leader.read(9)
    assert rows + in_step([leader, follower], 50)[1] == ROWS
    assert follower.decoded == 10


def test_what_was_sent_outlives_the_leader_and_another_takes_over(replica):
    leader, *others = replica(), replica(), replica()
    _, first, _ = in_step([leader, *others], 2)
    leader.read(8)
    leader.shared.close()
    assert [first + rows for rows in in_step(others, CHUNKS - 2)] == [ROWS] * 2
    assert others[0].decoded == 1 + CHUNKS - 10
    assert others[1].decoded <= 3


def test_a_reader_with_other_options_gets_its_own_rows(replica):
    leader, other = replica(), replica(dtypes={"id": str})
    assert in_step([leader, other], CHUNKS)[1] == [row | {"id": str(row["id"])} for row in ROWS]


def test_a_file_that_was_written_again_is_not_served_from_the_old_one(replica, path):
    (leader := replica()).read(1)
    changed = [row | {"name": row["name"].upper()} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(changed), path.with_suffix(".new"), CHUNK_ROWS)
    os.replace(path.with_suffix(".new"), path)
    assert in_step([leader, replica()], 5)[1] == changed[:50]


def test_each_replica_raises_the_error_of_a_bad_row(replica):
    replicas = [replica(dtypes={"id": "int8"}) for _ in range(2)]
    assert in_step(replicas, 12) == [ROWS[:120]] * 2
    for own in replicas:
        with pytest.raises(RecordError, match="row 128"):
            own.read()


@pytest.mark.parametrize("broken", ["memfd_create", "pwrite", "geteuid"])
def test_without_memory_or_with_another_user_each_decodes_for_itself(replica, monkeypatch, broken):
    def fail(*_):
        raise OSError

    monkeypatch.setattr(os, broken, (lambda: -1) if broken == "geteuid" else fail)
    replicas = [replica(), replica()]
    assert in_step(replicas, CHUNKS) == [ROWS] * 2
    assert [own.decoded for own in replicas] == [CHUNKS] * 2


def test_the_parts_that_are_held_take_no_descriptors(path, name, replica):
    leader, follower = replica(), replica()
    in_step([leader, follower], 2)
    before, parts = len(os.listdir("/proc/self/fd")), []
    for _ in range(20):
        leader.read()
        parts.append(next(follower._chunks).load(0, CHUNK_ROWS))
    assert len(os.listdir("/proc/self/fd")) <= before
    assert (follower.decoded, plain(parts[0].batches([0, 10])[0])) == (1, ROWS[20:30])


@pytest.mark.parametrize(
    "columns",
    [
        {"n": [1.5, 2.5]},
        {"long": [b"x" * 70_000, b""], "b": ["", ""]},
        {"pairs": pa.array([["a", "b"], ["c", ""]], pa.list_(pa.string(), 2)), "l": [[1], []]},
    ],
)
def test_every_kind_of_column_can_be_handed_over(replica, path, columns):
    table = pa.concat_tables([pa.table(columns)] * 3)
    pq.write_table(table, path, 2)
    replicas = [replica(), replica()]
    assert in_step(replicas, 3) == [table.to_pylist()] * 2
    assert replicas[1].decoded == 1


@contextlib.contextmanager
def forked(target, *arguments):
    """A process that runs `target(pipe, *arguments)`, and the other end of that pipe."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with ours, theirs:
        (process := context.Process(target=target, args=(theirs, *arguments))).start()
        try:
            yield process, ours
        finally:
            process.kill()
            process.join()
            process.close()


def answer(pipe):
    assert pipe.poll(DEADLINE)
    return pipe.recv()


def read_on_request(pipe, path, name):
    own = Replica(path, name)
    while True:
        pipe.send(own.read(pipe.recv()))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim_leads", [True, False])
def test_a_killed_or_frozen_peer_changes_no_row(path, name, stop, victim_leads):
    with forked(read_on_request, path, name) as (victim, pipe):
        own = Replica(path, name)
        with contextlib.closing(own.shared):
            rows = [] if victim_leads else own.read()
            for _ in range(5):
                pipe.send(1)
                assert len(answer(pipe)) == CHUNK_ROWS
                rows += own.read()
            assert own.decoded == (1 if victim_leads else 6)
            os.kill(victim.pid, stop)
            assert rows + own.read(CHUNKS - len(rows) // CHUNK_ROWS) == ROWS


def read_share(pipe, dataset, request):
    decoded, decode = [], parquet_reader._RowGroup._decode
    parquet_reader._RowGroup._decode = lambda *own: decoded.append(1) or decode(*own)
    for batch in open_source(dataset).read(request):
        pipe.send(plain(batch.value))
        pipe.recv()  # as a step waits for the other replicas
    pipe.send(len(decoded))


def test_processes_that_share_chunks_get_the_batches_of_one(path):
    dataset, seed = Dataset.from_parquet(path).shuffle(50).repeat(5).batch(30), os.getpid()
    expected = [plain(batch.value) for batch in open_source(dataset).read(ReadRequest(seed))]
    requests = [ReadRequest(seed, part=Partition(number, 3)) for number in range(3)]
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(forked(read_share, dataset, own))[1] for own in requests]
        for batch in expected:
            assert [row for pipe in pipes for row in answer(pipe)] == batch
            for pipe in pipes:
                pipe.send(None)
        assert sum(map(answer, pipes)) < 3 * 5 * CHUNKS
