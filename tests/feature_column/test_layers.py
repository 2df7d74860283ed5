import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchest import feature_column as fc
from torchest.core.errors import ConfigError, InputError
from torchest.nn.embedding import Table, defer_table_allocation

COLOR = fc.categorical_column_with_vocabulary_list("color", ["red", "green", "blue"])
A, B = (fc.categorical_column_with_identity(key, 5) for key in "ab")


def own_rows(layer, name):
    parameter, rows = layer.weight_rows()[name]
    return layer.get_parameter(parameter)[rows]


@pytest.mark.parametrize(
    "colors",
    [
        ["blue", "", "red"],
        ("blue", "", "red"),
        ["blue", None, "red"],
        [b"blue", b"\xff", b"red"],
        [["blue"], [], ["red"]],
        [["blue"], None, ("red", None)],
        np.array(["blue", "", "red"]),
        np.array([b"blue", b"", b"red"]),
        np.array([["", "blue"], ["", ""], ["red", ""]], object),
        pd.Series(["blue", None, "red"]),
        pd.Series(["blue", None, "red"], dtype="string"),
        pd.Series(["blue", None, "red"], dtype="category"),
        pa.array([["blue"], [], ["red"]]),
    ],
    ids=lambda colors: type(colors).__name__,
)
def test_text_reads_the_same_in_every_form(colors):
    output = fc.DenseFeatures([fc.indicator_column(COLOR)])({"color": colors})
    assert output.tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    "ids",
    [
        [1, None, 4],
        torch.tensor([1, -1, 4], dtype=torch.int8),
        [torch.tensor([1]), torch.tensor([], dtype=torch.int64), torch.tensor([4])],
        torch.tensor([[0, 1], [0, 0], [4, 0]]).to_sparse(),
    ],
)
def test_integers_read_the_same_in_every_form(ids):
    output = fc.DenseFeatures([fc.indicator_column(A)])({"a": ids})
    assert output.nonzero().tolist() == [[0, 1], [2, 4]]


BAG = st.lists(st.integers(0, 4), max_size=4)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(BAG, BAG), max_size=5), st.sampled_from([None, 0.5]))
def test_columns_in_one_table_each_combine_their_own_rows(rows, max_norm):
    columns = [
        fc.embedding_column(A, 3, "mean", max_norm=max_norm),
        fc.embedding_column(B, 3, "sqrtn", max_norm=max_norm),
    ]
    layer = fc.DenseFeatures(columns)
    assert len(layer.tables) == 1
    output = layer({"a": [a for a, _ in rows], "b": [b for _, b in rows]})
    first, second = (own_rows(layer, c.name).renorm(2, 0, max_norm or 1e9) for c in columns)
    assert output.shape == (len(rows), 6)
    for found, (a, b) in zip(output, rows, strict=True):
        parts = first[a].sum(0) / max(len(a), 1), second[b].sum(0) / max(len(b), 1) ** 0.5
        torch.testing.assert_close(found, torch.cat(parts))


def test_shared_embeddings_train_one_set_of_vectors():
    layer = fc.DenseFeatures(fc.shared_embeddings([A, B], 2, initializer=torch.nn.init.ones_))
    layer({"a": [1, 2], "b": [2, 2]}).sum().backward()
    (weight,) = layer.parameters()
    assert weight.grad.to_dense()[:, 0].tolist() == [0, 1, 3, 0, 0, 0]


def test_shared_embeddings_cannot_be_split_between_layers():
    first, _ = fc.shared_embeddings([A, B], 2)
    with pytest.raises(ConfigError, match="layers do not share weights"):
        fc.DenseFeatures([first])


def test_padding_and_missing_values_touch_no_row():
    model = fc.LinearModel([A, COLOR])
    model({"a": [[3, 1], []], "color": ["pink", "green"]}).sum().backward()
    assert model.table.weight.grad.coalesce().indices().tolist() == [[1, 3, 5 + 1]]


def test_a_linear_model_sums_every_kind_of_column():
    columns = [A, fc.numeric_column("x", 2), fc.indicator_column(COLOR)]
    model = fc.LinearModel(columns, units=2)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    output = model({"a": [[0, 4]], "x": [[2.0, -1.0]], "color": ["blue"]})
    a, x, color = (own_rows(model, column.name) for column in columns)
    torch.testing.assert_close(output[0], a[0] + a[4] + 2 * x[0] - x[1] + color[2] + model.bias)


def test_default_vectors_are_a_truncated_normal():
    column = fc.embedding_column(fc.categorical_column_with_hash_bucket("s", 2000), 16)
    vectors = own_rows(fc.DenseFeatures([column]), "s_embedding").detach()
    assert vectors.abs().max() <= 2 / 4
    assert vectors.std().item() == pytest.approx(0.8796 / 4, rel=0.03)


def test_given_vectors_fill_a_table_of_several_blocks():
    vectors = torch.randn(5000, 64)
    ids = fc.categorical_column_with_identity("a", 5000)
    layer = fc.DenseFeatures([fc.embedding_column(ids, 64, initializer=vectors, trainable=False)])
    output = layer({"a": torch.arange(5000)})
    assert torch.equal(output, vectors)
    assert not output.requires_grad


def test_tables_for_parameter_servers_hold_no_rows_and_nothing_is_a_buffer():
    huge = fc.categorical_column_with_hash_bucket("s", 10**10)
    with defer_table_allocation():
        model = fc.LinearModel([huge, fc.embedding_column(huge, 8), fc.indicator_column(COLOR)])
    assert [len(table.weight) for table in model.modules() if isinstance(table, Table)] == [0, 0]
    assert not list(model.buffers())


def test_numbers_keep_their_gradient_and_the_input_is_not_changed():
    x = torch.ones(3, requires_grad=True)
    layer = fc.DenseFeatures([fc.numeric_column("x", normalizer_fn=lambda x: x.mul_(4))])
    layer({"x": x}).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 1, 1], [4, 4, 4])


def test_large_integers_are_normalized_before_they_are_rounded():
    column = fc.numeric_column("t", dtype=int, normalizer_fn=fc.Standardize(1_700_000_000))
    assert fc.DenseFeatures([column])({"t": [1_700_000_003]}).item() == 3


@pytest.mark.parametrize("target", [torch.float64, "meta"])
def test_a_layer_without_weights_follows_to(target):
    layer = fc.DenseFeatures([fc.indicator_column(COLOR), fc.numeric_column("x")]).to(target)
    output, like = layer({"color": ["red"], "x": [1]}), torch.empty(0).to(target)
    assert (output.dtype, output.device) == (like.dtype, like.device)


def test_torch_compile_takes_raw_features():
    layer = fc.DenseFeatures([fc.embedding_column(COLOR, 2)])
    features = {"color": ["red", "blue"]}
    assert torch.equal(torch.compile(layer, backend="eager")(features), layer(features))


@pytest.mark.parametrize(
    ("column", "features", "message"),
    [
        (COLOR, {"colour": ["red"]}, "needs the feature 'color'.*Did you mean 'colour'"),
        (COLOR, torch.ones(2), "dict of features, but got a Tensor"),
        (COLOR, {"color": "red"}, "Batch the input"),
        (COLOR, {"color": ["red", 3]}, "holds int and str"),
        (COLOR, {"color": [[["red"]]]}, "holds list"),
        (A, {"a": [5]}, "'a' has ids 0 to 4, but got 5"),
        (A, {"a": [2**70]}, "beyond 64 bits"),
        (fc.numeric_column("x"), {"x": ["1.5"]}, "must hold numbers, but holds '1.5'"),
        (fc.numeric_column("x"), {"x": [1, None]}, "must hold numbers, but holds None"),
        (fc.numeric_column("x", normalizer_fn=torch.mean), {"x": [1, 2]}, "normalizer_fn of 'x'"),
        (
            fc.weighted_categorical_column(A, "w"),
            {"a": [[1, 2], [3]], "w": [[1.0], [2.0, 3.0]]},
            "one weight for each value",
        ),
    ],
)
def test_bad_features_are_named(column, features, message):
    with pytest.raises(InputError, match=message):
        fc.LinearModel([column])(features)
