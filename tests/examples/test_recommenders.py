"""The ranker and the retriever, on made-up ratings in the form of MovieLens."""

from pathlib import Path

import numpy as np
import pytest

import torchest as te
from tests.support import toy
from torchest.cli.job import Job
from torchest.examples import movielens, ranker, retriever

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """Each user rates films that follow one another, and likes those of even numbers."""
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("ratings")
    lines = [
        f"{user}\t{(film := (first + n) % 80 + 1)}\t{5 - 3 * (film % 2)}\t{1000 * n + user}\n"
        for user, first in enumerate(generator.integers(0, 80, 101), 1)
        for n in range(20)
    ]
    (folder / "u.data").write_text("".join(generator.permutation(lines)))
    return folder


def trained(name, data_dir, folder, *overrides, **limit):
    places = f"estimator.params.data_dir={data_dir}", f"run.model_dir={folder}"
    job = Job(str(CONFIGS / f"{name}.yaml"), [*places, *overrides])
    return job.estimator.train(job.train_spec.input_fn, **limit)


@pytest.mark.parametrize(("name", "header"), [("u.data", ""), ("ml-100k.inter", "user_id:token\n")])
def test_periods_follow_one_another_and_a_history_holds_only_the_past(tmp_path, name, header):
    times = [1, 2, 2, 3, 4, 5, 6, 7, 7, 8]
    lines = [f"{1 + (n == 3)}\t{10 + n}\t{1 + n % 5}\t{time}\n" for n, time in enumerate(times)]
    (tmp_path / name).write_text(header + "".join([*lines[5:], *lines[:5]]))
    params = {"data_dir": tmp_path, "history_length": 2}
    train, validation, test = (movielens.rows(params, period) for period in movielens.PERIODS)
    assert train["history"].tolist() == [[], [10], [10], [], [11, 12], [12, 14], [14, 15]]
    assert validation["film"].tolist() == [17, 18]
    assert validation["history"].tolist() == [[15, 16], [15, 16]]
    assert (test["history"].tolist(), test["history_stars"].tolist()) == ([[17, 18]], [[3, 4]])
    ((_, candidates),) = retriever.input_fn(te.ModeKeys.EVAL, params | {"evaluate_on": "test"})
    assert np.flatnonzero(candidates).tolist() == [3, 9]


@pytest.mark.parametrize("given", [True, False])
def test_without_the_data_an_error_says_where_to_get_it(tmp_path, given):
    with pytest.raises(te.InputError, match=r"grouplens\.org.*data_dir=FOLDER"):
        movielens.ratings({"data_dir": tmp_path if given else None})


@pytest.mark.parametrize("buckets", ["null", 5000])
def test_the_ranker_learns_which_films_are_liked(data_dir, tmp_path, buckets):
    hashed = (f"estimator.params.{key}_buckets={buckets}" for key in ("user", "film"))
    found = trained("ranker", data_dir, tmp_path, *hashed, epochs=3).evaluate(ranker.input_fn)
    assert min(found["auc"], found["user_auc"]) > 0.95


def test_the_retriever_finds_the_next_film(data_dir, tmp_path):
    job = trained("retriever", data_dir, tmp_path, "strategy.num_replicas=1", epochs=10)
    assert job.evaluate(retriever.input_fn)["ndcg_at_10"] > 0.6  # chance gives less than 0.1


@pytest.mark.processes
def test_the_retriever_learns_on_uneven_and_empty_slices_what_it_learns_alone(data_dir, tmp_path):
    def run(replicas):
        # The 1,616 rows make three batches of 538, and one of 2.
        settings = "estimator.params.batch_size=538", f"strategy.num_replicas={replicas}"
        smooth = "estimator.optimizer.initial_accumulator_value=0.01"
        job = trained("retriever", data_dir, tmp_path / str(replicas), *settings, smooth, epochs=1)
        return toy.weights(job), job.evaluate(retriever.input_fn)

    (weights, metrics), (expected_weights, expected) = run(3), run(1)
    toy.assert_close(weights, expected_weights, atol=1e-5)
    assert metrics == pytest.approx(expected, abs=1e-4)
