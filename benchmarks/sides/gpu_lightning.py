"""Lightning's side of the GPU comparisons, with its default logging and without a progress bar."""

import tempfile

import lightning as L
from torch.utils.data import DataLoader

from benchmarks.sides.gpu_work import Work, loss_of


class _Module(L.LightningModule):
    def __init__(self, work):
        super().__init__()
        self.work, self.model = work, work.model()

    def training_step(self, batch):
        self.log("loss", loss := loss_of(self.model(batch[0]), batch[1]))
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.work.after_step(outputs["loss"])

    def configure_optimizers(self):
        return self.work.optimizer(self.model)


def train(name, device, settings):
    work = Work(name, device)
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator=device,
            devices=1,
            precision="bf16-mixed" if work.is_bf16 else "32-true",
            max_epochs=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            default_root_dir=folder,
        ).fit(_Module(work), DataLoader(work.batches, batch_size=None))
    return work.figures()
