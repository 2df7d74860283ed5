"""The input of `configs/census.yaml`: UCI Adult (Becker and Kohavi, 1996, doi:10.24432/C5XW20).

The task is to tell from a person's census record whether they earn more than $50,000 a year.
"""

import os
from pathlib import Path
from typing import Any

import torchest as te
from torchest.core import files
from torchest.examples.download import download

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult"
SHA256 = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
COLUMNS = [
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "education_num",
    "marital_status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "capital_gain",
    "capital_loss",
    "hours_per_week",
    "native_country",
    "income",
]
CLASSES = {"<=50K": 0, "<=50K.": 0, ">50K": 1, ">50K.": 1}  # adult.test ends each label with a dot


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> te.data.Dataset:
    """`adult.data` to train on, and `adult.test` otherwise. A `?` is a category like any other."""
    training = mode == te.ModeKeys.TRAIN
    rows = te.data.Dataset.from_csv(
        locate("adult.data" if training else "adult.test", params),
        column_names=COLUMNS,
        comment="|",
        label="income",
        label_vocabulary=CLASSES,
    ).cache()
    return rows.shuffle().batch(params["batch_size"]) if training else rows.batch(4096)


def locate(name: str, params: dict[str, Any]) -> str:
    """The file `name` in `data_dir`. Without one, it is downloaded into the user's cache."""
    if params.get("data_dir"):
        return files.join(str(params["data_dir"]), name)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "torchest" / "census" / name
    url = params.get("data_url") or URL
    try:
        download(f"{url}/{name}", path, SHA256[name])
    except te.InputError as error:
        raise te.InputError(
            f"{error} Try again, or put {' and '.join(SHA256)} into a folder and pass "
            "estimator.params.data_dir=FOLDER."
        ) from error
    return str(path)
