"""TensorBoard summaries.

`scalar`, `histogram`, `image` and `text` work inside a `model_fn` or a hook. They record on the
chief, on the steps that `RunConfig.save_summary_steps` picks, and cost nothing on the others.
"""

from torchest.summary.recording import histogram, image, is_recording, scalar, text

__all__ = ["histogram", "image", "is_recording", "scalar", "text"]
