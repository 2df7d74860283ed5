"""A generated job, and the two ways to run it: by hand, and with torchest."""

import dataclasses
import itertools
import types

import torch
from hypothesis import strategies as st

import torchest as te
from tests.differential import inputs, layers, training
from tests.support import toy

SEED, EPOCHS = 3, 3


@dataclasses.dataclass(frozen=True)
class Job:
    layers: tuple[str, ...] = ()
    loss: str = "cross_entropy"
    optimizer: str = "sgd"
    sparse_optimizer: str = "sgd"
    schedule: str = "none"
    structure: str = "dict"
    input: str = "list"
    hooks: tuple[str, ...] = ()
    rows: int = 7
    batch_size: int = 4
    clip: float | None = None
    holds_frozen: bool = True  # whether the optimizer is given the frozen parameters too
    takes_turns: bool = False  # whether the head has an optimizer of its own, for odd steps
    dtype: torch.dtype = torch.float64

    @property
    def steps(self):
        return EPOCHS * -(-self.rows // self.batch_size)

    def model(self):
        return layers.Net(self.layers, self.dtype)

    def optimizers(self, model):
        sparse = [m.weight for m in model.modules() if getattr(m, "sparse", False)]
        head = list(model.head.parameters()) if self.takes_turns else []
        others = {id(p) for p in (*sparse, *head)}
        dense = [p for p in model.parameters() if p.requires_grad or self.holds_frozen]
        make = training.OPTIMIZERS[self.optimizer]
        built = {"dense": make([p for p in dense if id(p) not in others])}
        if head:
            built["head"] = make(head)
        if sparse:
            built["sparse"] = training.SPARSE_OPTIMIZERS[self.sparse_optimizer](sparse)
        return built

    def scheduler(self, optimizer):
        return training.SCHEDULES[self.schedule][0](optimizer, self.steps)

    def turn(self, step):
        """The optimizers that take the step after `step`, or None for all."""
        if not self.takes_turns:
            return None
        has_sparse = any(name.startswith("sparse") for name in self.layers)
        return ["head"] if step % 2 else ["dense", *["sparse"] * has_sparse]

    def compute_loss(self, model, columns, gather):
        if self.loss == "gradient_penalty":
            columns = columns._replace(x=columns.x.clone().requires_grad_())
        return training.LOSSES[self.loss](model(columns.x, columns.ids), columns, model, gather)

    def columns(self, numbers):
        index = torch.as_tensor(numbers)
        return inputs.Columns(*(column[index] for column in inputs.table(self.rows, self.dtype)))

    def input_fn(self):
        encode = inputs.STRUCTURES[self.structure][0]
        make = inputs.INPUTS[self.input][0]
        return make(self.rows, self.batch_size, lambda numbers: encode(self.columns(numbers)))


def jobs():
    def one(catalogue):
        return st.sampled_from(list(catalogue))

    return st.builds(
        Job,
        layers=st.lists(one(layers.LAYERS), min_size=1, max_size=3).map(tuple),
        loss=one(training.LOSSES),
        optimizer=one(training.OPTIMIZERS),
        sparse_optimizer=one(training.SPARSE_OPTIMIZERS),
        schedule=one(training.SCHEDULES),
        structure=one(inputs.STRUCTURES),
        input=one(inputs.INPUTS),
        hooks=st.lists(one(training.HOOKS), max_size=2, unique=True).map(tuple),
        rows=st.integers(5, 14),
        batch_size=st.integers(3, 8),
        clip=st.sampled_from([None, 0.5]),
        holds_frozen=st.booleans(),
        takes_turns=st.sampled_from([False, False, True]),
        dtype=st.sampled_from([torch.float64, torch.float32]),
    )


def by_hand(job, passes):
    """The weights after a plain PyTorch loop over `passes`, each a list of row numbers."""
    torch.manual_seed(SEED)
    model = job.model()
    optimizers = job.optimizers(model)
    schedulers = [s for s in map(job.scheduler, optimizers.values()) if s is not None]
    by_step = training.SCHEDULES[job.schedule][1] == "step"
    hooks = [training.HOOKS[name]() for name in job.hooks]
    run = types.SimpleNamespace(model=model, optimizers=optimizers, global_step=0)
    for order in passes:
        losses = []
        for numbers in inputs.in_batches(order, job.batch_size):
            for hook in hooks:
                hook.before_step(run)
            model.zero_grad()
            loss, _ = job.compute_loss(model, job.columns(numbers), lambda value: value)
            if not loss.isfinite():
                raise FloatingPointError
            loss.backward()
            losses.append(loss.item())
            for hook in hooks:
                hook.before_update(run)
            stepping = [optimizers[name] for name in job.turn(run.global_step) or optimizers]
            if job.clip:
                _clip([p for o in stepping for g in o.param_groups for p in g["params"]], job.clip)
            for stepper in (*stepping, *(schedulers if by_step else ())):
                stepper.step()
            run.global_step += 1
            for hook in hooks:
                hook.after_step(run)
        for scheduler in () if by_step else schedulers:
            scheduler.step(*[sum(losses) / len(losses)] * (job.schedule == "plateau"))
    for optimizer in optimizers.values():
        getattr(optimizer, "eval", lambda: None)()
    return model.state_dict()


def _clip(parameters, limit):
    """`clip_grad_norm_`, which itself refuses sparse gradients."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = sum(gradient.to_dense().square().sum() for gradient in gradients) ** 0.5
    for gradient in gradients:
        gradient.mul_(min(1.0, limit / (float(norm) + 1e-6)))


def with_torchest(
    job, folder, replicas=None, crash_at=None, seen=None, shards=None, sets=None, **settings
):
    """The weights that torchest trains. `seen` gets the row numbers that this process uses."""
    decode = inputs.STRUCTURES[job.structure][1]

    if shards:
        settings["train_distribute"] = te.distribute.FullyShardedStrategy(shards, num_gpus=0)

    def model_fn(features, labels, mode, model, global_step=0):
        columns, context = decode(features, labels), te.distribute.get_replica_context()
        if seen is not None:
            seen.extend(columns.number.tolist())
        loss, told = job.compute_loss(model, columns, lambda value: context.all_gather(value, 0))
        return te.EstimatorSpec(mode, loss=loss, optimize=job.turn(global_step), **told)

    def traceable(features, labels, mode, model):
        return model_fn(features, labels, mode, model)

    estimator = toy.estimator(
        folder,
        replicas,
        model_fn if job.takes_turns else traceable,
        job.model,
        job.optimizers,
        lr_scheduler=job.scheduler,
        lr_scheduler_interval=training.SCHEDULES[job.schedule][1],
        random_seed=SEED,
        clip_grad_norm=job.clip,
        save_summary_steps=None,
        **settings,
    )
    hooks = [training.HOOKS[name]() for name in job.hooks]
    hooks.append(toy.At(crash_at, toy.crash, rank=0))
    if sets is None:
        estimator.train(job.input_fn, hooks, epochs=EPOCHS)
    else:
        te.train_and_evaluate(
            estimator, te.TrainSpec(job.input_fn, None, hooks, epochs=EPOCHS), sets
        )
    return toy.weights(estimator)


def passes_of(job, seen):
    """The order of the rows in each pass. Only if torchest shuffles is that taken from `seen`."""
    kind = inputs.INPUTS[job.input][1]
    if kind != "shuffled":
        plain = list(range(job.rows))
        return [plain if kind == "plain" else inputs.order_of(n, job.rows) for n in range(EPOCHS)]
    passes = inputs.in_batches(seen, job.rows)
    assert [sorted(order) for order in passes] == [list(range(job.rows))] * EPOCHS
    assert any(one != other for one, other in itertools.pairwise(passes))
    return passes
