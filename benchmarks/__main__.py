"""Runs the comparisons: all of them, or those that are named. The machine should be idle."""

import argparse
import compileall
import contextlib
import os
import tempfile

from benchmarks.cluster import clicks, cluster, server
from benchmarks.gpu import gpu
from benchmarks.harness import cold, compare, warm
from benchmarks.sides.mlp import LARGE, SMALL

CORES = os.cpu_count()


def loader(stack, rounds):
    names = {"hand-written": "mlp.usual", "torchest": "ours.on_loader"}
    names |= {peer.title(): f"peers.{peer}" for peer in ("ignite", "accelerate", "lightning")}
    sides = {label: warm(stack, name) for label, name in names.items()}
    compare("Small MLP on a DataLoader", "ms per step", sides, ("<=", 0.85), rounds)


def dataset(stack, rounds):
    sides = {"tuned by hand": warm(stack, "mlp.tuned"), "torchest": warm(stack, "ours.on_dataset")}
    compare("Small MLP on a Dataset", "ms per step", sides, ("<=", 1.10), rounds)


def replicas(stack, rounds):
    for title, size, target in (("Small MLP", SMALL, 0.55), ("5M-parameter MLP", LARGE, 0.90)):
        names = {"hand-written DDP": "ours.hand_written_ddp", "torchest": "ours.mirrored"}
        sides = {label: warm(stack, name, size) for label, name in names.items()}
        compare(f"{title} on 2 replicas", "ms per step", sides, ("<=", target), rounds)


def _folders(stack):
    return lambda: stack.enter_context(tempfile.TemporaryDirectory())


def _census_sides(make):
    return {"tf.estimator": make("tf_estimator.census"), "torchest": make("ours.census")}


def census(stack, rounds):
    for batch, epochs, target in ((40, 5, 2), (512, 30, 3)):
        arguments = _folders(stack), batch, epochs
        sides = _census_sides(lambda name, own=arguments: warm(stack, name, *own, threads=CORES))
        compare(f"Census at batch {batch}", "examples/s", sides, (">=", target), rounds)


def compiled(stack, rounds):
    """Both sides in their steady state, which for torchest begins when it has compiled."""
    sides = {"tuned by hand": warm(stack, "mlp.tuned"), "torchest": warm(stack, "ours.compiled")}
    compare("Small MLP with compile=True", "ms per step", sides, ("<=", 0.6), rounds)
    names = {"tf.estimator": "tf_estimator.census", "torchest": "ours.compiled_census"}
    sides = {
        k: warm(stack, name, _folders(stack), 40, 5, threads=CORES) for k, name in names.items()
    }
    compare("Census at batch 40 with compile=True", "steps/s", sides, (">=", 4), rounds)


def process(stack, rounds):
    sides = _census_sides(lambda name: cold(name, _folders(stack), 40, 5, threads=CORES))
    compare("Census, the whole process", "seconds", sides, ("<=", 0.5), rounds)


def sharded(stack, rounds):
    kinds = {"mirrored": "MirroredStrategy", "fully sharded": "FullyShardedStrategy"}
    sides = {label: cold("sharding.memory", kind) for label, kind in kinds.items()}
    compare("200M parameters on 4 replicas", "peak MB", sides, ("<=", 0.4), 1)
    sides = {"hand-written FSDP2": cold("sharding.hand_written"), "torchest": cold("sharding.ours")}
    compare("200M parameters on 4 shards", "ms per step", sides, ("<=", 1.05), min(rounds, 3))


def checkpoint(stack, rounds):
    names = {
        "torch.save and fsync": "ours.stall_of_torch_save",
        "torchest": "ours.stall_of_a_checkpoint",
    }
    sides = {label: warm(stack, name, threads=CORES) for label, name in names.items()}
    compare("Training stalled by a 400 MB checkpoint", "ms", sides, ("<=", 0.25), rounds)


def adapter(stack, rounds):
    sides = {f"{4 * n} MB frozen": warm(stack, "ours.save_of_an_adapter", n) for n in (10, 100)}
    compare("A later save of a 4 MB adapter with AdamW", "ms", sides, ("<=",), rounds)


def start(stack, rounds):
    sides = {
        "one process": cold("mlp.first_step"),
        "torchest, 6 tasks": cold("ours.first_step_of_six"),
    }
    compare("From a new interpreter to the first step", "seconds", sides, ("<=", 2), rounds)


def memory(stack, rounds):
    sides = {"hand-written": cold("mlp.usual"), "torchest": cold("ours.without_checkpoints")}
    compare("Small MLP without checkpoints", "peak MB", sides, ("<=", 1.1), min(rounds, 3))


COMPARISONS = [
    loader,
    dataset,
    replicas,
    sharded,
    census,
    compiled,
    process,
    cluster,
    clicks,
    server,
    checkpoint,
    adapter,
    start,
    memory,
    gpu,
]

if __name__ == "__main__":
    by_name = {comparison.__name__: comparison for comparison in COMPARISONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(by_name))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - by_name.keys():
        parser.error(f"There is no comparison {unknown.pop()}. Choose from {', '.join(by_name)}.")
    chosen = arguments.names or by_name
    needs_census = {"census", "compiled", "process", "cluster", "server"} & set(chosen)
    if needs_census and "TORCHEST_CENSUS_DIR" not in os.environ:
        parser.error("Set TORCHEST_CENSUS_DIR to a folder that holds adult.data and adult.test.")
    compileall.compile_dir("torchest", quiet=1)  # as pip has done for every other side
    for name in chosen:
        with contextlib.ExitStack() as stack:
            by_name[name](stack, arguments.rounds)
