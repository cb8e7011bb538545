"""A GPT-2 with low-rank adapters, and the fortunes as passages of equal length."""

import zlib
from pathlib import Path

import peft
import torch
import transformers
from torch.utils.data import TensorDataset


def build(base: str, rank: int):
    model = transformers.AutoModelForCausalLM.from_pretrained(base).train()
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=["c_attn"],
        fan_in_fan_out=True,  # GPT-2 stores its matrices transposed
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def passages(folder: Path, base: str, topic: str = "wisdom", length: int = 48, held_out=False):
    """A topic's fortunes end to end, or the fifth of them that is `held_out`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    texts = [" ".join(each.split()) for each in (folder / topic).read_text("utf-8").split("\n%\n")]
    texts = [text for text in texts if (zlib.crc32(text.encode()) % 5 == 0) == held_out]
    ids = [n for each in tokenizer(texts).input_ids for n in [*each, tokenizer.eos_token_id]]
    return TensorDataset(torch.tensor(ids[: len(ids) // length * length]).view(-1, length))


def loss(model, batch):
    (ids,) = batch
    return model(input_ids=ids, labels=ids).loss
