"""`KeyedRows` against a dict, with the C extension's map and with NumPy's."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchest.core import native
from torchest.core.keyed import growing_array
from torchest.core.keyed.id_index import owners, scramble
from torchest.core.keyed.keyed_rows import VALUES, KeyedRows

IDS = st.sampled_from([-(2**63), 2**63 - 1, *range(-40, 200), *(n << 40 for n in range(1, 60))])
CHANGES = st.lists(st.tuples(st.booleans(), st.lists(IDS, unique=True, max_size=150)), max_size=12)


def add(store, ids):
    ids = np.array(ids, np.int64)
    store.columns[VALUES].put(store.add(ids), torch.from_numpy(~ids))


def empty():
    return KeyedRows(torch.empty(0, dtype=torch.int64))


@pytest.mark.parametrize("in_c", [True, False])
@given(CHANGES)
def test_ids_keep_their_values_while_others_come_and_go(in_c, changes):
    with pytest.MonkeyPatch.context() as patch:
        if not in_c:
            patch.setattr(native, "loops", lambda: None)
        store, held = empty(), set()
        for adds, ids in changes:
            found = store.find(np.array(ids, np.int64))
            assert (found >= 0).tolist() == [one in held for one in ids]
            if adds:
                add(store, [one for one in ids if one not in held])
            else:
                store.remove(found[found >= 0])
            held = held | {*ids} if adds else held - {*ids}
            assert sorted(store.ids) == sorted(held)
            assert store.find(store.ids).tolist() == list(range(len(held)))
            assert (store.columns[VALUES].bits == ~store.ids).all()


def test_a_map_that_c_has_filled_is_read_by_numpy(monkeypatch):
    store, ids = empty(), np.random.default_rng(0).integers(-(2**63), 2**63, 50_000)
    for part in np.split(ids, 50):
        add(store, part)
    monkeypatch.setattr(native, "loops", lambda: None)
    assert (store.find(ids) == np.arange(len(ids))).all()
    assert (store.find(ids + 1) == -1).all()


def test_the_hash_is_splitmix64s_and_spreads_ids_that_count_up():
    # The generator's first outputs from the seed 0, as its authors publish them.
    states = (np.arange(1, 3, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
    assert scramble(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert np.bincount(owners(np.arange(30_000) * 6, 3)) == pytest.approx([10_000] * 3, rel=0.03)


def test_endless_churn_does_not_grow_the_memory():
    store, sizes = empty(), []
    for step in range(300):
        add(store, np.arange(100) + 100 * step)
        store.remove((store.ids < 100 * (step - 9)).nonzero()[0])
        sizes.append(store.nbytes)
    assert max(sizes[100:]) <= 1.05 * max(sizes[:100])


def test_a_large_array_grows_in_place_and_is_copied_without_its_reserve(monkeypatch):
    monkeypatch.setattr(growing_array, "_COPIED_BYTES", 1000)
    add(store := empty(), range(200))
    address = store.ids.ctypes.data
    add(store, range(200, 100_000))
    assert store.ids.ctypes.data == address
    assert len(pickle.dumps(store)) < 2 * store.nbytes
    add(twin := copy.deepcopy(store), [-1])
    assert twin.find(np.array([-1, 5])).tolist() == [100_000, 5]


def test_steps_past_32_bits_are_kept():
    add(store := empty(), [4, 5])
    store.touch(np.array([0]), 7)
    store.touch(np.array([1]), 2**40)
    assert store.last_used.tolist() == [7, 2**40]
