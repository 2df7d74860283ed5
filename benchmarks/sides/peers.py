"""Other PyTorch trainers, each used as its own introduction shows, without progress bars."""

import tempfile
import time

import torch
import torch.nn.functional as F

from benchmarks.sides import mlp


def _timed(train):
    x, y, build = mlp.problem(**mlp.SMALL)
    model, epochs = build(), mlp.SMALL["epochs"]
    optimizer, batches = torch.optim.Adam(model.parameters()), mlp.loader(x, y)
    began = time.perf_counter()
    train(model, optimizer, batches, epochs)
    return mlp.figures(time.perf_counter() - began, model, x, y, epochs)


def ignite():
    from ignite.engine import create_supervised_trainer

    def train(model, optimizer, batches, epochs):
        create_supervised_trainer(model, optimizer, F.cross_entropy).run(batches, epochs)

    return _timed(train)


def accelerate():
    from accelerate import Accelerator

    def train(model, optimizer, batches, epochs):
        accelerator = Accelerator(cpu=True)
        model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
        for _ in range(epochs):
            for features, labels in batches:
                optimizer.zero_grad()
                accelerator.backward(F.cross_entropy(model(features), labels))
                optimizer.step()

    return _timed(train)


def lightning():
    import lightning as L

    def train(model, optimizer, batches, epochs):
        class Module(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def training_step(self, batch):
                self.log("loss", loss := F.cross_entropy(self.model(batch[0]), batch[1]))
                return loss

            def configure_optimizers(self):
                return optimizer

        with tempfile.TemporaryDirectory() as folder:
            options = {
                "accelerator": "cpu",
                "enable_progress_bar": False,
                "default_root_dir": folder,
            }
            L.Trainer(max_epochs=epochs, **options).fit(Module(), batches)

    return _timed(train)
