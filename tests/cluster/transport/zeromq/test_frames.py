"""Values as frames."""

import numpy as np
import pytest
import torch

import torchest as te
from torchest.cluster.transport.zeromq import frames

BIG = torch.arange(60_000.0).reshape(300, 200)
TENSORS = {
    "large": BIG,
    "transposed": BIG.T,
    "column": BIG[:1, 3],
    "scalar": torch.tensor(3),
    "empty": torch.empty(0, 4),
    "bool": BIG > 7,
    "bfloat16": BIG.bfloat16(),
    "conjugate": (BIG * 1j).conj(),
    "with gradient": BIG.clone().requires_grad_(),
    "sparse": torch.eye(3).to_sparse(),
}


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("offset", [0, 1])
def test_a_tensor_arrives_equal_and_aligned(name, offset):
    sent = frames.encode(TENSORS[name], "It")
    found = frames.decode([memoryview(bytearray(offset) + frame)[offset:] for frame in sent])
    torch.testing.assert_close(found, TENSORS[name], rtol=0, atol=0)
    assert found.is_sparse or found.data_ptr() % found.itemsize == 0


def test_large_tensors_and_arrays_are_never_copied_and_a_view_takes_only_its_rows():
    array = np.arange(50_000)
    sent = frames.encode({"rows": BIG[100:200], "ids": array}, "It")
    assert [len(frame) for frame in sent[1:]] == [80_000, array.nbytes]
    found = frames.decode(sent)
    assert found["rows"].data_ptr() == BIG[100:200].data_ptr()
    assert np.shares_memory(found["ids"], array)


def test_the_limit_is_one_gibibyte_for_all_frames_together():
    halves = [torch.empty(2**29, dtype=torch.uint8) for _ in range(2)]  # never touched
    with pytest.raises(te.ConfigError, match=r"The push has 1,073,74.*1,073,741,824 at most"):
        frames.encode(halves, "The push")
