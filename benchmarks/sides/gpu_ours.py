"""torchest's side of the GPU comparisons, with its default summaries and logging."""

import tempfile

import torchest as te
from benchmarks.sides.gpu_work import Work, loss_of


class _Steps(te.Hook):
    def __init__(self, work):
        self._work = work

    def after_step(self, run):
        self._work.after_step(run.loss)


def _model_fn(features, labels, mode, model):
    return te.EstimatorSpec(mode, loss=loss_of(model(features), labels))


def train(name, device, settings):
    work = Work(name, device)
    config = te.RunConfig(
        random_seed=0,
        save_checkpoints_secs=None,
        train_distribute=te.distribute.OneDeviceStrategy(device),
        precision="bf16" if work.is_bf16 else "fp32",
        **settings,
    )
    with tempfile.TemporaryDirectory() as folder:
        estimator = te.Estimator(
            _model_fn, folder, config, model=work.model, optimizer=work.optimizer
        )
        estimator.train(lambda: work.batches, [_Steps(work)])
    return work.figures()
