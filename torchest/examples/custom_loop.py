"""A training loop without an Estimator, on the handwritten digits.

python -m torchest.examples.custom_loop
torchrun --nproc-per-node 3 -m torchest.examples.custom_loop
"""

import itertools

import torch
import torch.nn.functional as F

import torchest as te
from torchest.examples import digits

PARAMS = {"hidden": 128, "lr": 3e-3, "batch_size": 64}


def train(steps: int) -> float:
    """Takes `steps` steps, and returns the accuracy. Every replica runs all of it."""
    strategy = te.distribute.get_strategy()
    torch.manual_seed(0)  # so that all replicas start from the same weights
    model = digits.model(PARAMS).to(strategy.device)
    parameters, optimizer = list(model.parameters()), digits.optimizer(model, PARAMS)

    batches = strategy.distribute_dataset(digits.input_fn(te.ModeKeys.TRAIN, PARAMS))
    for features, labels in itertools.islice(batches, steps):
        # Each replica has a slice of the batch, so the sum over all of them is the batch's mean.
        summed = F.cross_entropy(model(features["pixels"]), labels, reduction="sum")
        own = torch.autograd.grad(summed / PARAMS["batch_size"], parameters)
        for parameter, gradient in zip(parameters, strategy.reduce("sum", own), strict=True):
            parameter.grad = gradient
        optimizer.step()

    batches = strategy.distribute_dataset(digits.input_fn(te.ModeKeys.EVAL, PARAMS))
    with torch.no_grad():
        right = [model(features["pixels"]).argmax(1) == labels for features, labels in batches]
    return float(strategy.reduce("mean", torch.cat(right).float(), axis=0))


def main() -> None:
    """Trains on two replicas, or on those of a launcher, and prints what each one returned."""
    strategy = te.distribute.MirroredStrategy(num_replicas=2)
    print("Accuracy by replica:", strategy.launch(train, args=(300,)))


if __name__ == "__main__":
    main()
