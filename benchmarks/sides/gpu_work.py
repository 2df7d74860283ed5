"""What every side of a GPU comparison trains, and the hand-written loop. It needs only torch.

All sides get the same pinned batches and the same fused optimizer, and none saves checkpoints.
On the CPU each model shrinks to almost nothing, which only shows that the sides work.
"""

import functools
import gc
import math
import resource
import time

import torch
import torch.nn.functional as F

from benchmarks.sides import gpu_models as models

_DISTINCT_BATCHES = 4


def _resnet(full):
    rows, side, classes = (128, 224, 1000) if full else (4, 32, 10)
    size = (64, (3, 4, 6, 3)) if full else (4, (1, 2))
    build = functools.partial(models.resnet, classes, *size)
    return (
        build,
        classes,
        lambda: (torch.randn(rows, 3, side, side), torch.randint(classes, [rows])),
    )


def _gpt(full, layers):
    rows, length, classes = (8, 1024, 50257) if full else (2, 8, 50)
    size = (768, 12, layers) if full else (16, 2, 1)

    def batch():
        text = torch.randint(classes, (rows, length + 1))
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()

    return functools.partial(models.Gpt, classes, length, *size), classes, batch


def _mlp(full):
    build = functools.partial(models.perceptron, 64, 128, 128, 10)
    return build, 10, lambda: (torch.randn(64, 64), torch.randint(10, [64]))


def _dcn(full):
    rows, ids, dimension, hidden = (512, 260_000, 16, 256) if full else (8, 100, 2, 8)

    def batch():
        features = {"numbers": torch.randn(rows, 13), "ids": torch.randint(ids, (rows, 26))}
        return features, torch.randint(2, [rows])

    return functools.partial(models.DeepCross, 13, 26, ids, dimension, hidden), 2, batch


_SGD = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True)
_ADAMW = functools.partial(torch.optim.AdamW, lr=1e-4, fused=True)
# The problem, its optimizer, whether it is in bf16, and the steps that warm up and that are timed.
_KINDS = {
    "resnet": (_resnet, _SGD, True, 6, 20),
    "gpt": (functools.partial(_gpt, layers=12), _ADAMW, True, 6, 20),
    "short gpt": (functools.partial(_gpt, layers=4), _ADAMW, True, 6, 30),
    "mlp": (_mlp, _ADAMW, False, 50, 500),
    "dcn": (_dcn, _ADAMW, False, 50, 300),
}


def each_tensor(fn, value):
    return {key: fn(own) for key, own in value.items()} if isinstance(value, dict) else fn(value)


@functools.lru_cache(1)
def _problem(name, on_gpu):
    torch.compiler.reset()  # other models must not count towards its limit of recompilations
    build, classes, batch = _KINDS[name][0](on_gpu)
    torch.manual_seed(0)
    place = torch.Tensor.pin_memory if on_gpu else torch.Tensor.clone
    batches = [tuple(each_tensor(place, own) for own in batch()) for _ in range(_DISTINCT_BATCHES)]
    return build, classes, batches


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Work:
    """One run. A side trains on `batches`, calls `after_step`, and returns `figures`."""

    def __init__(self, name, device):
        self._device, self._on_gpu = device, device == "cuda"
        _, self._optimizer, self.is_bf16, self._warm_up, self._timed = _KINDS[name]
        if not self._on_gpu:
            self._warm_up, self._timed = 6, 10
        self._build, self._classes, distinct = _problem(name, self._on_gpu)
        self.batches = [distinct[n % len(distinct)] for n in range(self._warm_up + self._timed)]
        self._steps = 0
        if self._on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def model(self):
        torch.manual_seed(0)
        with torch.device(self._device):
            return self._build()

    def optimizer(self, model):
        return self._optimizer(model.parameters())

    def after_step(self, loss):
        self._steps += 1
        if self._steps == self._warm_up:
            self._began = self._now()
        elif self._steps == len(self.batches):
            self._seconds, self._loss = self._now() - self._began, torch.as_tensor(loss).item()

    def figures(self):
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if self._on_gpu:
            peak = torch.cuda.max_memory_reserved()
            torch.cuda.empty_cache()  # for the other sides
        if not math.isfinite(self._loss):
            raise SystemExit(f"The loss is {self._loss}.")
        return {
            "ms per step": 1000 * self._seconds / self._timed,
            "peak MB": peak / 2**20,
            "learned": 1 - self._loss / math.log(self._classes),  # 0 for a uniform guess
        }

    def _now(self):
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def by_hand(name, device, settings):
    def forward(model, features, labels):
        with torch.autocast(device, torch.bfloat16, enabled=work.is_bf16):
            return loss_of(model(features), labels)

    def move(tensor):
        return tensor.to(device, non_blocking=True)

    work = Work(name, device)
    model = work.model()
    optimizer, step = (
        work.optimizer(model),
        torch.compile(forward) if "compile" in settings else forward,
    )
    for features, labels in work.batches:
        optimizer.zero_grad()
        loss = step(model, each_tensor(move, features), move(labels))
        loss.backward()
        optimizer.step()
        work.after_step(loss)
    return work.figures()
