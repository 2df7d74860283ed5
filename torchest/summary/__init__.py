"""Summaries, and the trackers that they go to.

`scalar`, `histogram`, `image` and `text` work inside a `model_fn` or a hook. They record on the
chief, on the steps that `RunConfig.save_summary_steps` picks, and cost nothing on the others.
They go to the event files in `model_dir`, and to each of `RunConfig.trackers`.
"""

from torchest.summary.entries import Histogram, Image, LogEntry
from torchest.summary.recording import histogram, image, is_recording, scalar, text
from torchest.summary.tracker import TrackedRun, Tracker
from torchest.summary.trackers.json_lines_tracker import JsonLinesTracker
from torchest.summary.trackers.mlflow_tracker import MLflowTracker
from torchest.summary.trackers.tensorboard_tracker import TensorBoardTracker
from torchest.summary.trackers.wandb_tracker import WandbTracker

__all__ = [
    "Histogram",
    "Image",
    "JsonLinesTracker",
    "LogEntry",
    "MLflowTracker",
    "TensorBoardTracker",
    "TrackedRun",
    "Tracker",
    "WandbTracker",
    "histogram",
    "image",
    "is_recording",
    "scalar",
    "text",
]
