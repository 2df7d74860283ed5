"""Fine-tuning a Hugging Face text classifier, with its tokenizer and a padding collator.

The reviews are synthetic, filled into templates. Those to evaluate on use adjectives that training
never saw, so only a model that knew English beforehand does better than chance.
"""

import itertools
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import torchest as te
from torchest.core.errors import import_extra

_TEMPLATES = (
    "The {thing} was {adjective}.",
    "Honestly, I found the whole {thing} {adjective} from start to finish.",
    "Everyone who came with us thought that the {thing} was {adjective}, and so did I.",
)
_THINGS = ("film", "meal", "hotel", "concert", "book", "tour")
# For each class: bad, then good.
_TRAINING_WORDS = (
    "bad awful boring poor dreadful disappointing unpleasant weak",
    "good great wonderful lovely superb enjoyable charming impressive",
)
_EVALUATION_WORDS = (
    "terrible horrible dull miserable annoying",
    "excellent fantastic delightful brilliant amazing",
)


def model(params: dict[str, Any]) -> nn.Module:
    """The pretrained encoder, under a new head for two classes."""
    kind = import_extra("transformers", "huggingface").AutoModelForSequenceClassification
    return kind.from_pretrained(params["pretrained"], num_labels=2)


def model_fn(features: Any, mode: te.ModeKeys, model: nn.Module) -> te.EstimatorSpec:
    """A batch is one mapping, with the labels in it, from which the model computes its own loss."""
    output = model(**features)
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"good": output.logits.softmax(-1)[:, 1]})
    if mode == te.ModeKeys.TRAIN:
        return te.EstimatorSpec(mode, loss=output.loss)
    accuracy = te.metrics.accuracy(features["labels"], output.logits.argmax(-1))
    return te.EstimatorSpec(mode, loss=output.loss, eval_metric_ops={"accuracy": accuracy})


def warm_up_and_decay(optimizer: torch.optim.Optimizer, total_steps: int) -> Any:
    """A learning rate that rises for a tenth of the steps, and then falls to zero."""
    schedule = import_extra("transformers", "huggingface").get_linear_schedule_with_warmup
    return schedule(optimizer, total_steps // 10, total_steps)


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> DataLoader[Any]:
    """An ordinary `DataLoader`. Each replica collates, and so pads, only its own rows."""
    transformers = import_extra("transformers", "huggingface")
    tokenizer = transformers.AutoTokenizer.from_pretrained(params["pretrained"])
    training = mode == te.ModeKeys.TRAIN
    reviews = synthetic_reviews(_TRAINING_WORDS if training else _EVALUATION_WORDS)
    rows: Any = [{**tokenizer(text, truncation=True), "label": label} for text, label in reviews]
    pad = transformers.DataCollatorWithPadding(tokenizer)
    return DataLoader(rows, params["batch_size"], shuffle=training, collate_fn=pad)


def synthetic_reviews(words: tuple[str, str]) -> list[tuple[str, int]]:
    """Every template with every thing and every adjective, and the adjective's class."""
    return [
        (template.format(thing=thing, adjective=adjective), label)
        for label, adjectives in enumerate(words)
        for template, thing, adjective in itertools.product(_TEMPLATES, _THINGS, adjectives.split())
    ]
