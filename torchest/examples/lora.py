"""Fine-tuning a language model with LoRA, on paragraphs of very different lengths.

The text is Python's language reference, which comes with the interpreter. Only the adapters are
trained, so all checkpoints share one copy of the pretrained weights.
"""

from pydoc_data import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import torchest as te
from torchest.core.errors import import_extra

_PADDING = -100  # the label that torch's losses skip


def model(params: dict[str, Any]) -> nn.Module:
    """The pretrained model, frozen, with an adapter beside each attention layer."""
    transformers, peft = (import_extra(name, "huggingface") for name in ("transformers", "peft"))
    # Without dropout, every strategy gives the same weights.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    base = transformers.AutoModelForCausalLM.from_pretrained(params["pretrained"], **no_dropout)
    for weight in base.parameters():  # they map a file, and every save would have to read them
        weight.data = weight.data.clone()
    adapters = peft.LoraConfig(r=params["rank"], target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, adapters)


def model_fn(features: Any, labels: Any, mode: te.ModeKeys, model: nn.Module) -> te.EstimatorSpec:
    """The mean loss of the tokens. `loss_weight` says how many a replica's rows have."""
    logits = model(input_ids=features["tokens"], use_cache=False).logits
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"next_tokens": logits.argmax(-1)})
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=_PADDING)
    return te.EstimatorSpec(mode, loss=loss, loss_weight=(labels != _PADDING).sum())


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> DataLoader[Any]:
    """One paragraph in a hundred to evaluate on, and the others to train on."""
    kind = import_extra("transformers", "huggingface").AutoTokenizer
    tokenizer, training = kind.from_pretrained(params["pretrained"]), mode == te.ModeKeys.TRAIN
    texts = [text for n, text in enumerate(paragraphs()) if (n % 100 != 0) == training]
    rows = tokenizer(texts, truncation=True, max_length=params["max_tokens"])["input_ids"]
    return DataLoader(rows, params["batch_size"], shuffle=training, collate_fn=pad)


def paragraphs() -> list[str]:
    """The distinct paragraphs that have five words or more."""
    words = (part.split() for text in topics.topics.values() for part in text.split("\n\n"))
    return sorted({" ".join(own) for own in words if len(own) >= 5})


def pad(rows: list[list[int]]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Each token's label is the next one. Padding comes last, so no real token attends to it."""
    tokens = [torch.tensor(row) for row in rows]
    inputs = pad_sequence([own[:-1] for own in tokens], batch_first=True)
    return {"tokens": inputs}, pad_sequence([own[1:] for own in tokens], True, _PADDING)
