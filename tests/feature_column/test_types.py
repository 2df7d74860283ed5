"""No value changes on its way to an id, and a row's score does not depend on other rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchest as te
from torchest import feature_column as fc
from torchest.core.logs import warn_once

CITY = fc.categorical_column_with_vocabulary_list("city", ["Paris", "Lyon"])
CROSS = fc.crossed_column(["zip", CITY], 100_003)
CITIES, ZIPS, LABELS = ["Paris", "Lyon"], [75001, 69001], [1, 0]


@pytest.fixture(autouse=True)
def _no_warning_has_been_given():
    warn_once.cache_clear()


def estimator(folder, **options):
    return te.LinearClassifier([CROSS], folder, optimizer="SGD", **options)


def rows(zips):
    features = {"city": CITIES, "zip": np.array(zips) if type(zips[0]) is int else zips}
    return te.data.Dataset.from_tensor_slices((features, LABELS)).batch(2)


def scores(job, zips, cities=CITIES):
    return [row["logits"].item() for row in job.predict([{"city": cities, "zip": zips}])]


def ids(values, column=CROSS):
    features = {"zip": values, "city": ["Paris"] * len(values)}
    encoded = fc.FeatureEncoder(linear=[column])(features)
    return next(leaf for key, leaf in encoded.items() if key.endswith("/ids"))[:, 0].tolist()


FORMS = {
    "integers": ZIPS,
    "text": ["75001", "69001"],
    "floats": [75001.0, 69001.0],
    "lists of integers": [[75001], [69001]],
    "some lists of text": [["75001"], "69001"],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_key_scores_alike_in_every_form_after_training_in_any(form, tmp_path):
    job = estimator(tmp_path).train(rows(FORMS[form]))
    expected = scores(job, FORMS[form])
    assert expected == pytest.approx([0.05, -0.05])  # one step of 0.2 on gradients of a quarter
    export = te.export.load(job.export_saved_model(tmp_path / "export"))
    for zips in FORMS.values():
        assert scores(estimator(tmp_path), zips) == expected
        assert export({"city": CITIES, "zip": zips})["logits"].ravel().tolist() == expected
        assert job.evaluate(rows(zips))["loss"] == pytest.approx(np.log1p(np.exp(-0.05)))


@pytest.fixture(scope="module")
def on_integers(tmp_path_factory):
    return estimator(tmp_path_factory.mktemp("integers")).train(rows(ZIPS))


def test_a_row_that_turns_a_column_into_text_moves_no_other_score(on_integers):
    found = scores(on_integers, ["75001", "69001", "01234", ""], [*CITIES, *CITIES])
    assert found == scores(on_integers, [*ZIPS, 1234, None], [*CITIES, *CITIES])


@pytest.mark.parametrize("odd", [["75001", "SW1A"], [75001, 69001.5], ["75001", "9" * 19]])
def test_a_value_that_the_trained_type_cannot_hold_is_named(on_integers, odd):
    with pytest.raises(te.InputError, match=r"'zip' holds .* trained on integers"):
        scores(on_integers, odd)


@pytest.mark.parametrize("encode_once", [True, False])
def test_training_does_not_go_on_in_another_type(on_integers, tmp_path, encode_once):
    resumed = estimator(on_integers.model_dir, encode_once=encode_once)
    warm = estimator(tmp_path, encode_once=encode_once, warm_start_from=on_integers.model_dir)
    for job in resumed, warm:
        with pytest.raises(te.InputError, match=r"'zip' holds text.*dtypes=\{'zip': int\}"):
            job.train(rows(FORMS["text"]))


def test_an_encoder_of_the_model_converts_and_any_other_is_refused(on_integers, tmp_path):
    model, text = on_integers.load_model(), {"city": CITIES, "zip": FORMS["text"]}
    fc.FeatureEncoder.of(model).save(tmp_path)
    encoder = fc.FeatureEncoder.load(tmp_path)
    assert encoder.feature_spec["zip"] == te.data.VarLenFeature(torch.int64)
    assert model(encoder(text)).ravel().tolist() == scores(on_integers, ZIPS)
    for other in text, {"city": CITIES, "zip": FORMS["lists of integers"]}:
        with pytest.raises(te.InputError, match="trained on integers"):
            model(on_integers.feature_encoder(other))


def test_a_compiled_layer_learns_the_type_of_encoded_features():
    layer = fc.LinearModel([CROSS])
    encoded = fc.FeatureEncoder(linear=[CROSS])({"city": CITIES, "zip": FORMS["text"]})
    torch.compile(layer, backend="eager")(encoded)
    assert fc.FeatureEncoder.of(layer).dtypes == {"city": str, "zip": str}


def test_a_list_in_one_row_does_not_make_a_value_of_anothers_empty_text():
    layer = fc.DenseFeatures([fc.indicator_column(fc.categorical_column_with_hash_bucket("s", 5))])
    assert layer({"s": ["", ["a"], [""]]}).sum(1).tolist() == [0, 1, 1]


LARGE = [123456781, 123456782]


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor(LARGE, dtype=torch.float32),
        np.float32(LARGE),
        list(torch.tensor(LARGE, dtype=torch.float32)[:, None]),
        torch.tensor([300, 301], dtype=torch.bfloat16),
        [2**53 + 1, 1.0],
    ],
    ids=lambda values: type(values).__name__,
)
def test_floats_that_may_be_rounded_ids_are_not_crossed(values):
    with pytest.raises(te.InputError, match="'zip' is crossed, but holds floats"):
        ids(values)


def test_whole_floats_are_crossed_as_their_integers_and_fractions_draw_a_warning(caplog):
    assert ids(np.float64([*LARGE, np.nan])) == ids([*LARGE, None])
    assert not caplog.messages
    assert ids([2.1, 2.7]) == ids([2.0, 2.9]) == ids([2, 2])
    (message,) = caplog.messages
    assert "'zip' holds fractions" in message


@pytest.mark.parametrize(
    "column", [CROSS, fc.categorical_column_with_hash_bucket("zip", 10**9, int)]
)
def test_integers_with_gaps_stay_exact_in_pandas_and_arrow_columns(column):
    values = [2**60 + 1, 2**60 + 2, None]
    expected = ids(values, column)
    assert len(set(expected)) == 3
    for given in pd.Series(values, dtype="Int64"), pa.array(values), pa.chunked_array([values]):
        assert ids(given, column) == expected


@pytest.mark.parametrize(
    "make",
    [np.uint64, lambda v: list(np.uint64(v)), lambda v: torch.from_numpy(np.uint64(v)), list],
)
def test_unsigned_ids_are_kept_or_refused_and_never_wrap(make):
    assert ids(make([2**63 - 1])) == ids([2**63 - 1])
    for value in 2**63, 2**64 - 1:
        with pytest.raises(te.InputError, match="'zip' holds an integer beyond 64 bits"):
            ids(make([1, value]))


@pytest.mark.parametrize("encode_once", [True, False])
@pytest.mark.parametrize(
    ("visits", "normalizer", "message"),
    [
        (np.nan, None, r"'visits' has missing values.*defaults=\{'visits': 0\}"),
        (np.inf, None, "'visits' has infinite values"),
        (0, torch.log, "'visits' has infinite values after its normalizer_fn"),
    ],
)
def test_a_number_that_would_spoil_training_is_named(
    tmp_path, visits, normalizer, message, encode_once
):
    columns = [fc.numeric_column("price"), fc.numeric_column("visits", normalizer_fn=normalizer)]
    features = {"price": np.float32([1, 2]), "visits": np.float32([3, visits])}
    batches = te.data.Dataset.from_tensor_slices((features, LABELS)).batch(2)
    for job in (
        te.LinearClassifier(columns, tmp_path / "a", encode_once=encode_once),
        te.DNNClassifier([2], columns, tmp_path / "b", encode_once=encode_once),
    ):
        with pytest.raises(te.InputError, match=message):
            job.train(batches)


def test_a_gap_that_is_passed_on_or_bucketized_is_named_once(caplog):
    buckets = fc.bucketized_column(fc.numeric_column("age"), [18])
    layer = fc.DenseFeatures([fc.numeric_column("visits"), buckets])
    for _ in range(2):
        layer({"visits": pd.Series([1, None], dtype="Int64"), "age": [np.nan, 3]})
    assert sorted(text.split("'")[1] for text in caplog.messages) == ["age", "visits"]


def test_two_groups_of_embeddings_cannot_have_one_name():
    a, b = (fc.categorical_column_with_identity(key, 5) for key in "ab")
    columns = fc.shared_embeddings([a], 2, "sum", None, "ids")
    columns += fc.shared_embeddings([b], 3, "sum", None, "ids")
    with pytest.raises(te.ConfigError, match="2 groups of embeddings are named 'ids'"):
        fc.DenseFeatures(columns)


def test_a_masked_value_is_a_gap(caplog):
    ids = fc.indicator_column(fc.categorical_column_with_identity("id", 2))
    features = {"id": np.ma.array([1, 0], mask=[0, 1]), "x": np.ma.masked_equal([2.0, -99], -99)}
    layer = fc.DenseFeatures([ids, fc.numeric_column("x")])
    np.testing.assert_array_equal(layer(features), [[0, 1, 2], [0, 0, np.nan]])
    assert ["'x' has missing values" in text for text in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("entry", "value", "warns"),
    [
        ("a", " a", True),
        (" a", "a", True),
        ("a", "a\xa0", True),
        (" a", " a", False),
        ("a", " z", False),
    ],
)
def test_a_value_that_is_unknown_only_for_its_spaces_draws_a_warning(caplog, entry, value, warns):
    column = fc.categorical_column_with_vocabulary_list("c", [entry, "b"], default_value=1)
    found = fc.DenseFeatures([fc.indicator_column(column)])({"c": [value, value]})
    assert found.argmax(1).tolist() == [0 if value == entry else 1] * 2
    assert ["spaces around" in text for text in caplog.messages] == [True] * warns


def test_a_bucket_that_rounding_decides_draws_a_warning_whose_advice_works(caplog):
    def buckets(values, boundary, **options):
        column = fc.bucketized_column(fc.numeric_column("t", dtype="int64", **options), [boundary])
        return fc.DenseFeatures([column])({"t": values}).argmax(1).tolist()

    noon = 1_700_000_000
    assert buckets([noon - 1000, noon], noon) == [0, 1]
    assert buckets([noon - 1, noon], 0, normalizer_fn=fc.Standardize(noon)) == [0, 1]
    assert not caplog.messages
    buckets([noon - 1, noon], noon)
    assert ["rounds values of 't'" in text for text in caplog.messages] == [True]
