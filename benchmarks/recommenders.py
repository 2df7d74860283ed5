"""The figures of docs/recommenders.md: python -m benchmarks.recommenders FOLDER_WITH_U_DATA."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import torchest as te
from torchest.cli.job import Job
from torchest.examples import movielens, ranker, retriever
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables

CONFIGS = Path(__file__).parents[1] / "configs"
SEEDS = (0, 1, 2)


class TableSizes(te.Hook):
    """Notes how many hashed rows, with Adagrad's sums, would fill each dynamic table's memory."""

    def __init__(self) -> None:
        self.found: dict[str, dict[str, int]] = {}

    def end(self, run: Any) -> None:
        """Measures the tables as training leaves them."""
        for name, link in dynamic_tables(run.model).items():
            rows, weight = link.table.rows, link.table.weight
            buckets = rows.nbytes // (2 * weight.shape[1] * weight.itemsize) - 1  # one row pads
            sizes = {"rows": len(rows), "bytes": rows.nbytes, "buckets": buckets}
            self.found["user" if name.startswith("users") else "film"] = sizes


def measure(name: str, data_dir: str, *overrides: str, hooks: tuple[te.Hook, ...] = ()) -> None:
    """Trains and evaluates the job `name`, and prints its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        places = f"estimator.params.data_dir={data_dir}", f"run.model_dir={folder}"
        job = Job(str(CONFIGS / f"{name}.yaml"), [*places, *overrides])
        job.estimator.train(job.train_spec.input_fn, hooks=hooks, epochs=job.train_spec.epochs)
        example = ranker if name == "ranker" else retriever
        print(name, *overrides, json.dumps(job.estimator.evaluate(example.input_fn)), flush=True)


def baselines(data_dir: str) -> None:
    """Prints what a score for each film gets, which knows nothing of the user."""
    params = {"data_dir": data_dir, "history_length": 1, "evaluate_on": "test"}
    train, test = (movielens.rows(params, period) for period in ("train", "test"))
    films, liked = retriever.catalogue(params), train["stars"] >= ranker.LIKED
    places = films.searchsorted(train["film"])
    counts, likes = (np.bincount(places, own, len(films)) for own in (None, liked))
    scores = ((likes + 5 * liked.mean()) / (counts + 5))[films.searchsorted(test["film"])]
    labels = test["stars"] >= ranker.LIKED
    print("share of likes: auc", te.metrics.auc(labels, scores, bins="exact").result())
    print("share of likes: user_auc", te.metrics.grouped_auc(labels, scores, test["user"]).result())
    total = None
    for features, candidates in retriever.input_fn(te.ModeKeys.EVAL, params):
        is_next = np.asarray(features["film"])[:, None] == films
        part = te.metrics.ndcg(is_next, np.tile(counts, (len(is_next), 1)), 10, candidates)
        total = total.merge(part) if total else part
    print("popularity: ndcg_at_10", total and total.result())
    print("test rows of new users:", np.isin(test["user"], train["user"], invert=True).mean())


def main() -> None:
    """Prints each figure on a line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    data_dir = parser.parse_args().data_dir
    baselines(data_dir)
    for seed in (f"run.random_seed={seed}" for seed in SEEDS):
        measure("ranker", data_dir, seed, hooks=(sizes := TableSizes(),))
        print("tables", sizes.found)
        hashed = {k: f"estimator.params.{k}_buckets={v['buckets']}" for k, v in sizes.found.items()}
        measure("ranker", data_dir, seed, *hashed.values())
        measure("ranker", data_dir, seed, hashed["film"])
        measure("retriever", data_dir, seed, "strategy.num_replicas=1")
    measure("retriever", data_dir, "run.random_seed=0", "strategy.num_replicas=2")


if __name__ == "__main__":
    main()
