"""The dynamic tables of an export. They are arguments of its program, and files of their own."""

from collections.abc import Sequence

import safetensors.torch
import torch

from torchest.checkpoint.writing import as_safetensors
from torchest.core import files

TABLES = "tables"
SortedRows = tuple[torch.Tensor, torch.Tensor]  # ids in order, and their rows


def write_tables(folder: str, tables: Sequence[SortedRows]) -> list[str]:
    """Writes `tables` into the export `folder` without a copy, and returns the files' names."""
    names = [f"{TABLES}/{number}.safetensors" for number in range(len(tables))]
    for name, (ids, rows) in zip(names, tables, strict=True):
        files.make_folder(files.join(folder, TABLES))
        files.write(files.join(folder, name), *as_safetensors({"ids": ids, "rows": rows}))
    return names


def read_table(path: str) -> SortedRows:
    """A local file is mapped, so a row takes memory only once it is read. Others are read whole."""
    is_local = files.is_local(path)
    load_file, load = safetensors.torch.load_file, safetensors.torch.load
    tensors = load_file(files.locate(path)[1]) if is_local else load(files.read(path))
    return tensors["ids"], tensors["rows"]
