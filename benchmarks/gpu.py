"""torchest on one GPU, against a hand-written loop and Lightning. It needs no network."""

import argparse
import contextlib
import functools
import os

import torch

from benchmarks.harness import ENVIRONMENTS, Side, report, take_turns

FAST = {"gpu_fast_paths": True}
# The title, the work, torchest's settings, and the targets for time and for memory.
CASES = [
    ("ResNet-50 in bf16", "resnet", FAST, 1.02, 1.1),
    ("GPT-2 in bf16", "gpt", FAST, 1.02, 1.1),
    ("Small MLP with cuda_graphs", "mlp", {**FAST, "cuda_graphs": True}, 0.5, None),
    ("DCN ranker with cuda_graphs", "dcn", {**FAST, "cuda_graphs": True}, 0.5, None),
    ("Four layers of GPT-2, compiled", "short gpt", {**FAST, "compile": True}, 1.05, 1.1),
]
TOLERANCE = 0.05  # kernels on a GPU add in any order, so runs drift apart


def _ask(side, *arguments):
    side.start(*arguments)
    return side.result()


def _start(stack, device):
    """A process for the hand-written loop, for torchest, and for Lightning if it can train here."""

    def start(name):
        return stack.enter_context(contextlib.closing(Side(name, threads=1)))

    hand, ours = start("gpu_work.by_hand"), start("gpu_ours.train")
    if not os.path.exists(python := ENVIRONMENTS["gpu_lightning"]):
        print(f"\nLightning is left out, because there is no {python}.")
        return hand, ours, None
    try:
        _ask(lightning := start("gpu_lightning.train"), "mlp", device, {})
    except SystemExit as failure:
        print(f"\nLightning is left out, because it fails: {str(failure).splitlines()[-1]}")
        return hand, ours, None
    return hand, ours, lightning


def _compare(case, processes, device, rounds):
    title, work, settings, time_target, memory_target = case
    hand, ours, lightning = (
        side and functools.partial(_ask, side, work, device) for side in processes
    )
    is_compiled = "compile" in settings
    sides = {
        "compiled by hand" if is_compiled else "hand-written": lambda: hand(settings),
        "torchest": lambda: ours(settings),
    }
    if not is_compiled:
        sides["torchest, defaults"] = lambda: ours({})
        sides |= {"Lightning": lambda: lightning({})} if lightning else {}
    runs = take_turns(sides, rounds)
    report(title, "ms per step", runs, ("<=", time_target), TOLERANCE)
    if memory_target:
        report(title, "peak MB", runs, ("<=", memory_target), TOLERANCE)


def gpu(stack, rounds, device="cuda"):
    if device == "cuda" and not torch.cuda.is_available():
        print("\nThere is no GPU, so that comparison is left out.")
        return
    if device == "cpu":
        print("These are tiny models on the CPU, so the figures and the targets mean nothing.")
    processes, failed = None, []
    for case in CASES:
        processes = processes or _start(stack, device)
        try:
            _compare(case, processes, device, rounds)
        except SystemExit as failure:  # time on a GPU is scarce, so the other cases still run
            print(f"\n{case[0]} FAILED: {failure}", flush=True)
            stack.close()
            processes, failed = None, [*failed, case[0]]
    if failed:
        raise SystemExit(f"These comparisons failed: {', '.join(failed)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        gpu(stack, arguments.rounds, arguments.device)
