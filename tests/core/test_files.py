"""Paths that may be URLs."""

import os

import pytest

from torchest.core import files
from torchest.data import TFRecordWriter


@pytest.mark.parametrize(
    ("path", "folder", "name"),
    [
        ("a", ".", "a"),
        ("/a", "/", "a"),
        ("a/b/", "a", "b"),
        ("s3://bucket/run/a", "s3://bucket/run", "a"),
        ("s3://bucket/", "s3://", "bucket"),
        ("hdfs:///a", "hdfs:///", "a"),
        ("memory://a", "memory://", "a"),
    ],
)
def test_the_folder_of_a_url_is_a_url(path, folder, name):
    assert files.split(path) == (folder, name)


def test_a_file_at_the_root_of_a_store_makes_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with TFRecordWriter(url := f"memory://{tmp_path.name}") as writer:
        writer.write(b"record")
    assert b"record" in files.read(url)
    files.publish(url, b"replaced")
    assert (files.read(url), os.listdir()) == (b"replaced", [])
