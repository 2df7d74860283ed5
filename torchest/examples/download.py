"""Fetching an example's data."""

import fcntl
import hashlib
import http.client
import urllib.request
from pathlib import Path

from tqdm import tqdm

from torchest.core import files
from torchest.core.errors import InputError

MAX_BYTES = 2**26
TIMEOUT_SECS = 30


def download(url: str, path: Path, sha256: str) -> None:
    """Makes `path` the file at `url`, unless it has the checksum `sha256` already."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of a job's processes, one fetches and the rest wait
            if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
                return
            data = _fetch(url, path.name)
            if (found := hashlib.sha256(data).hexdigest()) != sha256:
                raise InputError(
                    f"{url} is cut short or has changed: its SHA-256 is {found}, not {sha256}."
                )
            files.publish(path, data)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {url} to {path}: {error}.") from error


def _fetch(url: str, title: str) -> bytes:
    data = bytearray()
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECS) as response,
        tqdm(total=response.length, desc=title, unit="B", unit_scale=True) as progress,
    ):
        while len(data) <= MAX_BYTES and (chunk := response.read(2**16)):
            data += chunk
            progress.update(len(chunk))
    return bytes(data)
