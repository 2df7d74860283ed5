"""Sequence columns and their layer, outside a job."""

import logging

import numpy as np
import pytest
import torch

import torchest as te
from tests.support.reference import each_case
from torchest import feature_column as fc
from torchest.core import flat
from torchest.core.logs import warn_once
from torchest.data.features import dtype_name

CASES = each_case("sequence_columns/answers")
ITEMS = fc.sequence_categorical_column_with_identity("items", 5)
PRICES = fc.sequence_numeric_column("prices", default_value=-1)


def build(spec, file):
    if spec["kind"] == "numeric":
        double = (lambda x: x * 2 + 1) if spec["normalized"] else None
        return fc.sequence_numeric_column(spec["key"], *spec["args"], normalizer_fn=double)
    args = [file if arg == "FILE" else arg for arg in spec["args"]]
    column = getattr(fc, f"sequence_categorical_column_with_{spec['kind']}")(spec["key"], *args)
    if spec["embedding"] is None:
        return fc.indicator_column(column)
    combiner, max_norm = spec["embedding"]
    vectors = np.sin(np.arange(2 * column.num_buckets)).reshape(-1, 2)
    return fc.embedding_column(column, 2, combiner, vectors, max_norm=max_norm)


@pytest.fixture
def columns(case, tmp_path):
    (tmp_path / "words").write_text("a\nb\nné\n007\n", "utf-8")
    return [build(spec, tmp_path / "words") for spec in case["columns"]]


def assert_recorded(case, layer, read):
    if "error" in case:
        with pytest.raises(te.InputError, match="row 0 of this batch 'a' has 2 and 'b' has 1"):
            layer(read())
        return
    values, lengths = layer(read())
    torch.testing.assert_close(values, torch.tensor(case["values"]), atol=2e-6, rtol=0)
    torch.testing.assert_close(lengths, torch.tensor(case["lengths"]))
    assert values.shape[2] == layer.out_features


def features_of(case):
    convert = np.array if case["form"] == "padded" else list
    return {key: convert(rows) for key, rows in case["features"].items()}


@CASES
def test_values_lengths_and_parse_specs_are_tensorflows(case, columns):
    assert_recorded(case, fc.SequenceFeatures(columns), lambda: features_of(case))
    spec = {key: te.data.VarLenFeature(dtype) for key, dtype in case["spec"].items()}
    assert fc.make_parse_example_spec(columns) == spec


@CASES
def test_a_saved_encoder_gives_the_same_answers(case, columns, tmp_path):
    fc.FeatureEncoder(sequence=columns).save(tmp_path / "encoder")
    encoder = fc.FeatureEncoder.load(tmp_path / "encoder")
    assert_recorded(case, fc.SequenceFeatures(columns), lambda: encoder(features_of(case)))


@CASES
def test_parsed_records_give_the_same_answers(case, columns):
    spec, given = fc.make_parse_example_spec(columns), case["features"]
    rows = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]

    def parse():
        if case["form"] == "steps":
            records = [te.data.serialize_sequence_example({}, row) for row in rows]
            return te.data.parse_sequence_example(records, None, spec)[1]
        if case["form"] == "padded":
            padded = {k: te.data.FixedLenFeature(4, dtype_name(f.dtype)) for k, f in spec.items()}
            return te.data.parse_example(list(map(te.data.serialize_example, rows)), padded)
        parsed = te.data.parse_example(list(map(te.data.serialize_example, rows)), spec)
        assert all(isinstance(own, flat.Ragged) for own in flat.stored(parsed).values())
        return parsed

    assert_recorded(case, fc.SequenceFeatures(columns), parse)


def test_every_form_of_a_feature_reads_alike():
    layer = fc.SequenceFeatures([fc.indicator_column(ITEMS), PRICES])
    items, prices = [[3, 1], [], [4]], [[0.5, 2.0], [], [3.0]]
    expected = layer({"items": items, "prices": prices})
    padded = torch.tensor([[0.5, 2], [0, 0], [3, 0]])
    for other_items, other_prices in (
        (torch.tensor([[3, 1], [-1, -1], [4, -1]]), padded),
        (torch.tensor([[3, 1], [0, 0], [4, 0]]).to_sparse(), padded.to_sparse()),
        (list(map(torch.tensor, items)), list(map(np.array, prices))),
        ([(3, 1), None, 4], [[[0.5], [2]], None, [[3]]]),
        ([[3, 1], -1, [4, None]], padded[..., None].numpy()),
    ):
        torch.testing.assert_close(layer({"items": other_items, "prices": other_prices}), expected)


@pytest.mark.parametrize("rows", [0, 2])
def test_rows_without_steps_get_one_step_of_padding(rows):
    layer = fc.SequenceFeatures([fc.embedding_column(ITEMS, 2), PRICES])
    values, lengths = layer({"items": [[]] * rows, "prices": [[]] * rows})
    torch.testing.assert_close(values, torch.tensor([0.0, 0, -1]).expand(rows, 1, 3))
    assert lengths.tolist() == [0] * rows


def test_a_missing_number_in_a_list_stays_a_step_and_is_named(caplog):
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        values, lengths = fc.SequenceFeatures([PRICES])({"prices": [[1.0, None], [np.nan]]})
    assert values.isnan()[..., 0].tolist() == [[False, True], [True, False]]
    assert lengths.tolist() == [2, 1]
    assert "'prices' has missing values" in caplog.text


@pytest.mark.parametrize("kind", ["identity", "dynamic_ids"])
def test_a_context_column_and_a_sequence_train_one_table(kind):
    argument = 5 if kind == "identity" else torch.int64
    item = getattr(fc, f"categorical_column_with_{kind}")("item", argument)
    seen = getattr(fc, f"sequence_categorical_column_with_{kind}")("seen", argument)
    item, seen = fc.shared_embeddings([item, seen], 1, initializer=torch.nn.init.zeros_)
    layer = fc.SequenceFeatures([seen], [item])
    (table,) = layer.parameters()
    features = {"item": [2, 4], "seen": [[2, 1, 2], []]}
    (layer(features)[0].sum() + 10 * layer.context(features).sum()).backward()
    torch.optim.SGD([table], lr=1).step()
    expected = [0, -1, -12, 0, -10]
    assert layer.context({"item": list(range(5))}).flatten().tolist() == expected
    assert layer({"seen": [list(range(5))]})[0].flatten().tolist() == expected
    if kind == "dynamic_ids":
        assert next(iter(layer.tables.values())).ids().tolist() == [1, 2, 4]


_EMBEDDED, _PLAIN = fc.embedding_column(ITEMS, 2), fc.categorical_column_with_identity("item", 5)
_SHARED = fc.shared_embeddings([ITEMS, _PLAIN], 2)
_PAIRS = fc.SequenceFeatures([fc.sequence_numeric_column("x", 2)])
_BOTH = fc.SequenceFeatures([_EMBEDDED, PRICES])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.DenseFeatures([_EMBEDDED]), "is a sequence column"),
        (lambda: fc.DenseFeatures([PRICES]), "is a sequence column"),
        (lambda: fc.LinearModel([ITEMS]), "is a sequence column"),
        (lambda: te.LinearClassifier([ITEMS]), "is a sequence column"),
        (lambda: te.DNNClassifier([4], [fc.indicator_column(ITEMS)]), "is a sequence column"),
        (lambda: fc.SequenceFeatures([fc.numeric_column("x")]), "'x' is not one"),
        (lambda: fc.SequenceFeatures(_SHARED), "list it in context_columns"),
        (lambda: fc.SequenceFeatures(_SHARED[:1]), "as context_columns"),
        (lambda: fc.DenseFeatures(_SHARED[1:]), "as context_columns"),
        (lambda: fc.SequenceFeatures([PRICES], [_EMBEDDED]), "that are not sequences"),
        (lambda: fc.SequenceFeatures([ITEMS]), "Wrap it in embedding_column"),
        (lambda: fc.crossed_column([ITEMS, "x"], 9), "cannot take the sequence"),
        (lambda: fc.weighted_categorical_column(ITEMS, "x"), "cannot take the sequence"),
        (lambda: fc.bucketized_column(PRICES, [1]), "takes a numeric_column"),
        (lambda: fc.sequence_numeric_column("x", default_value=[1]), "one number"),
        (lambda: _BOTH.context({}), "has no context"),
        (lambda: _PAIRS({"x": [[1.0, 2.0, 3.0]]}), "must have 2 number"),
        (lambda: _PAIRS({"x": [[[1.0], [2.0]]]}), "must have 2 number"),
        (lambda: _PAIRS({"x": [[[1.0, 2.0, 3.0], [2.0]]]}), "must have 2 number"),
        (lambda: _PAIRS({"x": [["a", "b"]]}), "must hold numbers"),
        (lambda: _BOTH({"items": [[5]], "prices": [[1]]}), "has ids 0 to 4, but got 5"),
        (lambda: _BOTH({"items": [[1.5]], "prices": [[1]]}), "holds floats"),
        (lambda: _BOTH({"items": [[1, 2]], "prices": torch.ones(1, 1)}), "equally many steps"),
        (lambda: _BOTH({"items": [[1]], "prices": [[1], [2]]}), "equal numbers of rows"),
    ],
)
def test_a_column_in_the_wrong_place_and_input_that_does_not_fit_are_refused(make, message):
    with pytest.raises(te.TorchestError, match=message):
        make()
