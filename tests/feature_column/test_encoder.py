import json
import pickle

import numpy as np
import pytest
import torch
from farmhash import Fingerprint64
from hypothesis import given, settings
from hypothesis import strategies as st

from torchest import feature_column as fc
from torchest.core import nest
from torchest.core.errors import ConfigError, InputError
from torchest.data import Dataset


def make_columns(normalizer=torch.log1p):
    age = fc.numeric_column("age", normalizer_fn=normalizer)
    color = fc.categorical_column_with_vocabulary_list("color", ["red", "grün"], num_oov_buckets=2)
    tags = fc.categorical_column_with_hash_bucket("tags", 7)
    weighted = fc.weighted_categorical_column(tags, "strength")
    shop = fc.categorical_column_with_identity("shop", 4, default_value=0)
    size = fc.numeric_column("size", 2, normalizer_fn=fc.Standardize([1, 2], 3))
    wide = [size, weighted, fc.crossed_column([fc.bucketized_column(age, [1, 3]), "tags"], 11)]
    deep = [age, fc.indicator_column(weighted), fc.indicator_column(color)]
    deep += [fc.embedding_column(tags, 3), fc.embedding_column(shop, 3)]
    return wide, [*deep, fc.embedding_column(color, 2, max_norm=0.5)]


class Model(torch.nn.Module):
    def __init__(self, wide, deep):
        super().__init__()
        self.wide, self.deep = fc.LinearModel(wide, 2), fc.DenseFeatures(deep)
        for parameter in self.wide.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, features):
        return torch.cat([self.wide(features), self.deep(features)], 1)


def make_features(rows, most_tags=3):
    random = np.random.default_rng(rows)
    lengths = random.integers(0, most_tags + 1, rows)
    return {
        "age": random.uniform(0, 90, rows),
        "size": random.normal(size=(rows, 2)),
        "color": random.choice(["red", "grün", "pink", ""], rows),
        "shop": random.integers(-1, 6, rows),
        "tags": [random.choice(list("abcdef"), n).tolist() for n in lengths],
        "strength": [random.uniform(size=n).tolist() for n in lengths],
    }


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 12), st.lists(st.integers(0, 11), max_size=6))
def test_rows_of_an_encoded_dataset_equal_the_same_raw_rows(size, picks):
    wide, deep = make_columns()
    model, raw = Model(*make_columns()), make_features(size)
    encoded = fc.FeatureEncoder(linear=wide, dense=deep)(raw)
    assert all(isinstance(leaf, torch.Tensor) for leaf in encoded.values())
    rows = np.array([pick for pick in picks if pick < size], np.int64)
    expected = model(nest.take_rows(raw, rows))
    torch.testing.assert_close(model(nest.take_rows(encoded, rows)), expected)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(*[st.lists(st.text(max_size=3), max_size=3)] * 2), min_size=1))
def test_a_cross_equals_the_formula_in_plain_integers(rows):
    k, word = 0xC6A4A7935BD1E995, 2**64

    def mix(x):
        return x % word ^ x % word >> 47

    def join(a, text):
        return mix(mix((a ^ k ^ mix(Fingerprint64(text.encode()) * k) * k) * k) * k)

    layer = fc.DenseFeatures([fc.indicator_column(fc.crossed_column(["a", "b"], 97))])
    output = layer({"a": [a for a, _ in rows], "b": [b for _, b in rows]})
    for counts, (a, b) in zip(output, rows, strict=True):
        ids = [join(join(0xDECAFCAFFE, x), y) % 97 for x in a for y in b]
        assert counts.tolist() == [ids.count(i) for i in range(97)]


def test_an_encoder_maps_a_dataset_and_passes_on_what_it_does_not_read():
    model, raw = Model(*make_columns()), make_features(6)
    encoder = fc.FeatureEncoder.of(model, keep=["age"])
    dataset = Dataset.from_tensor_slices(({**raw, "id": range(6)}, range(6))).batch(6)
    ((encoded, labels),) = dataset.map(encoder).map(encoder)
    assert {key for key in encoded if not key.startswith("encoded/")} == {"age", "id"}
    assert labels.tolist() == list(range(6))
    torch.testing.assert_close(model(encoded), model(raw))


def test_features_encoded_for_other_columns_are_refused():
    small, large = (fc.categorical_column_with_hash_bucket("s", size) for size in (5, 6))
    with pytest.raises(InputError, match="encoded for other columns"):
        fc.LinearModel([large])(fc.FeatureEncoder(linear=[small])({"s": ["a"]}))


@pytest.mark.parametrize(
    "functions", [(torch.sqrt, torch.log), (lambda x: x / 10, lambda x: x / 11)]
)
def test_layers_that_differ_only_in_a_function_are_not_confused(functions):
    first, second = ([fc.numeric_column("x", normalizer_fn=fn)] for fn in functions)
    raw = {"x": torch.tensor([[100.0]])}
    with pytest.raises(InputError, match="encoded for other columns"):
        fc.DenseFeatures(first)(fc.FeatureEncoder(dense=second)(raw))
    both = fc.FeatureEncoder(dense=first, linear=second)(raw)
    for columns, fn in zip((first, second), functions, strict=True):
        assert fc.DenseFeatures(columns)(both) == fn(raw["x"])


def test_two_random_functions_cannot_be_told_apart_and_are_refused():
    noisy = (lambda x: x + torch.rand_like(x), lambda x: x - torch.rand_like(x))
    first, second = ([fc.numeric_column("x", normalizer_fn=fn)] for fn in noisy)
    with pytest.raises(ConfigError, match="differ only in their normalizer_fn"):
        fc.FeatureEncoder(dense=first, linear=second)


def test_looking_at_a_normalizer_changes_no_state_and_draws_nothing():
    state, norm = torch.get_rng_state(), torch.nn.BatchNorm1d(1)
    functions = {"a": norm, "b": lambda x: x + torch.rand_like(x)}
    fc.DenseFeatures([fc.numeric_column(key, normalizer_fn=fn) for key, fn in functions.items()])
    assert torch.equal(state, torch.get_rng_state())
    assert norm.training
    assert norm.num_batches_tracked == 0


def test_a_normalizer_that_looks_at_other_rows_draws_one_warning(caplog):
    column = fc.numeric_column("by_batch", normalizer_fn=lambda x: (x - x.mean()) / x.std())
    fc.DenseFeatures([column, fc.numeric_column("by_row", normalizer_fn=torch.log)])
    fc.LinearModel([column])
    (message,) = caplog.messages
    assert "'by_batch' depends on the other rows" in message


def test_a_saved_encoder_and_an_exported_model_need_none_of_the_code(tmp_path):
    calls = []
    model = Model(*make_columns(lambda x: calls.append(x) or torch.log1p(x))).eval()
    encoder = fc.FeatureEncoder.of(model)
    encoder.save(tmp_path)
    example = encoder(make_features(2, most_tags=1))
    axes = {0: torch.export.Dim("rows"), 1: torch.export.Dim.AUTO}
    program = torch.export.export(model, (example,), dynamic_shapes=(dict.fromkeys(example, axes),))
    run, loaded = program.module(), fc.FeatureEncoder.load(tmp_path)
    assert loaded.feature_spec == encoder.feature_spec
    for rows, most_tags in (1, 0), (3, 9), (1000, 2):
        raw = make_features(rows, most_tags)
        expected = model(raw)
        calls.clear()
        torch.testing.assert_close(run(loaded(raw)), expected)
        assert not calls
    torch.testing.assert_close(pickle.loads(pickle.dumps(loaded))(raw), encoder(raw))


def test_a_normalizer_that_cannot_be_traced_is_named(tmp_path):
    column = fc.numeric_column("x", normalizer_fn=lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(ConfigError, match="normalizer_fn of 'x' cannot be saved"):
        fc.FeatureEncoder(dense=[column]).save(tmp_path)


def test_a_newer_or_damaged_encoder_file_is_refused(tmp_path):
    fc.FeatureEncoder(dense=[fc.numeric_column("x")]).save(tmp_path)
    path = tmp_path / "encoder.json"
    text = path.read_text()
    path.write_text(json.dumps({**json.loads(text), "version": 4}))
    with pytest.raises(ConfigError, match=r"version 4.*Upgrade torchest"):
        fc.FeatureEncoder.load(tmp_path)
    for damaged in text[:-9], text.replace('"shape"', '"shaep"'):
        path.write_text(damaged)
        with pytest.raises(ConfigError, match="missing or damaged"):
            fc.FeatureEncoder.load(tmp_path)
