"""`DynamicEmbedding` by itself, and in a loop of the user's."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchest as te
from tests.dynamic import jobs
from tests.support import toy
from torchest.distribute import DynamicEmbedding
from torchest.nn.dynamic import eviction


def trainer(**policy):
    table = DynamicEmbedding(2, **policy)
    optimizer = torch.optim.SGD(table.parameters(), lr=1.0)

    def step(ids):
        optimizer.zero_grad()
        table(torch.tensor(ids, dtype=torch.int64)).sum().backward()
        optimizer.step()
        return table.ids().tolist()

    return table, step


@pytest.mark.parametrize("kind", jobs.OPTIMIZERS)
def test_a_plain_loop_trains_it_like_a_plain_embedding(kind):
    torch.manual_seed(0)
    model = jobs.Net(**jobs.POLICY)
    optimizers = jobs.optimizers(model, kind)
    for features, labels in [*jobs.batches()] * 2:
        model.zero_grad()
        F.mse_loss(model(features), labels).backward()
        for optimizer in optimizers.values():
            optimizer.step()
    state = {key: value for key, value in model.state_dict().items() if "slot" not in key}
    toy.assert_close(state, jobs.by_hand(kind), atol=1e-5)


def test_only_an_update_makes_a_row():
    table, step = trainer()
    ids = torch.tensor([5, -(2**63)])
    table(ids).sum().backward()
    with torch.no_grad():
        assert not table(ids).any()
    assert not table.eval()(ids).any()
    table.train()
    assert step([6]) == [6]  # zero_grad has dropped the other gradient


def test_an_id_gets_its_row_at_its_third_use_in_one_step_or_in_several():
    table, step = trainer(min_count=3, initializer=nn.init.ones_)
    assert [step([1, 2, 2, 2]), step([1]), step([1])] == [[2], [2], [1, 2]]
    assert table.eval()(torch.tensor([1, 2])).tolist() == [[0, 0], [1, 1]]  # 1 has had a gradient


@given(
    st.lists(st.lists(st.integers(0, 60), max_size=25), max_size=25),
    st.none() | st.integers(1, 6),
    st.none() | st.integers(1, 40),
)
def test_the_rows_that_stay_are_the_last_used(steps, steps_to_live, max_rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eviction, "_WINDOW", 2)
        _, step = trainer(steps_to_live=steps_to_live, max_rows=max_rows)
        last_used = {}
        for now, ids in enumerate(steps):
            last_used |= dict.fromkeys(ids, now)
            alive = [(at, n) for n, at in last_used.items() if now - at < (steps_to_live or 99)]
            last_used = {n: at for at, n in sorted(alive, reverse=True)[:max_rows]}
            assert step(ids) == sorted(last_used)


def test_first_values_depend_on_the_seed_and_the_id_and_follow_the_initializer():
    def first(seed, ids):
        torch.manual_seed(seed)
        return DynamicEmbedding(8, initializer=lambda rows: rows.normal_(3, 2))(ids).detach()

    rows = first(0, torch.arange(20_000))
    assert torch.equal(first(0, torch.tensor([77, 5])), rows[[77, 5]])
    assert not (first(1, torch.tensor([5])) == rows[5]).any()
    assert (rows.mean(), rows.std()) == pytest.approx((3, 2), abs=0.05)
    assert len(rows.unique(dim=0)) == len(rows)
    assert (torch.corrcoef(rows.T) - torch.eye(8)).abs().max() < 0.04


def test_a_state_dict_or_a_copy_goes_on_as_the_table_itself_does():
    def build():
        torch.manual_seed(0)
        table = DynamicEmbedding(2, **jobs.POLICY)
        return table, te.optim.Ftrl(table.parameters(), lr=0.1)

    def train(table, optimizer, batches):
        for places in batches:
            optimizer.zero_grad()
            table(jobs.KNOWN[places]).sin().sum().backward()
            optimizer.step()
        return table.state_dict()

    first, loaded, batches = build(), build(), jobs.PLACES.split(5)
    train(*first, batches[:6])
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    for part, state in zip(loaded, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    copied, expected = copy.deepcopy(first), train(*first, batches[6:])
    toy.assert_same_bits(train(*loaded, batches[6:]), expected)
    toy.assert_same_bits(train(*copied, batches[6:]), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_its_rows_follow_a_change_of_type(dtype):
    table, step = trainer(initializer=nn.init.ones_)
    step([3, 3])
    table.to(dtype)
    step([3, 4])
    rows = table.eval()(torch.tensor([3, 4]))
    assert (rows.dtype, rows.tolist()) == (dtype, [[-2, -2], [0, 0]])


@pytest.mark.parametrize("ids", [torch.ones(2), torch.ones(2).double(), torch.ones(2) > 0, [1, 2]])
def test_ids_that_are_not_integers_are_refused(ids):
    with pytest.raises(te.InputError, match="must be a tensor of integers"):
        DynamicEmbedding(2)(ids)


@pytest.mark.parametrize("name", ["embedding_dim", "min_count", "steps_to_live", "max_rows"])
def test_a_setting_of_zero_is_refused(name):
    with pytest.raises(te.ConfigError, match=name):
        DynamicEmbedding(**{"embedding_dim": 2, name: 0})


@pytest.mark.parametrize("make", [DynamicEmbedding, functools.partial(te.distribute.Embedding, 5)])
@pytest.mark.parametrize(
    ("initializer", "row"),
    [
        (lambda rows: torch.full_like(rows, 3), [3, 3]),
        (lambda rows: rows.fill_(3) * 2, [3, 3]),
        (lambda rows: rows[:, 1].fill_(3), [0, 3]),
    ],
    ids=["returned", "both", "partial"],
)
def test_no_initializer_leaves_a_row_with_leftover_memory(make, initializer, row):
    assert make(2, initializer=initializer)(torch.tensor([1, 4])).tolist() == [row, row]


def test_unsigned_ids_are_batched_and_looked_up():
    def batched(ids, dtype):
        rows = te.data.Dataset.from_tensor_slices({"id": torch.tensor(ids, dtype=dtype)})
        (batch,) = rows.shuffle(seed=0).batch(2)
        assert batch["id"].dtype == dtype
        assert sorted(batch["id"].tolist()) == ids
        return batch["id"]

    table = DynamicEmbedding(2)
    for ids in batched([1, 2**16 - 1], torch.uint16), batched([1, 2**32 - 1], torch.uint32):
        assert torch.equal(table(ids), table(torch.tensor(ids.tolist())))
    with pytest.raises(te.InputError, match=r"uint64.*view\(torch.int64\)"):
        table(batched([1, 2**64 - 1], torch.uint64))
