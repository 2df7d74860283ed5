import pytest

from torchest.data.formats import csv_reader, storage


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a file, and returns its path."""

    def save(content, name="a.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_BYTES", 64)
    monkeypatch.setattr(csv_reader, "_SAMPLE_BYTES", 64)
