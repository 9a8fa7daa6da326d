"""Draws a ``Trainer`` or TRL job from a seed, with subclasses and callbacks."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TrainerCallback

from tests.integrations import trainers
from tests.integrations.trainers import VOCAB

STEPS = 8


def llama():
    """TRL builds a reference model from the same folder, as from the Hub."""
    with torch.random.fork_rng():
        torch.manual_seed(5)
        config = transformers.LlamaConfig(
            vocab_size=VOCAB,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            attention_dropout=0.1,
            bos_token_id=2,
            eos_token_id=1,
            pad_token_id=0,
        )
        return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCAB)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1", padding_side="left"
    )


def texts(*columns):
    rng = random.Random(1)

    def text():
        return "".join(f"{rng.randrange(3, VOCAB)} " for _ in range(rng.randint(2, 4)))

    return Dataset.from_list([{name: text() for name in columns} for _ in range(14)])


def reward(completions, **_):
    return [sum(map(ord, completion)) % 7 / 7 for completion in completions]


def keeps_a_file(base, save_method, load_method):
    """A subclass whose loss depends on a count that it keeps in ``checkpoint-N``."""

    class Keeping(base):
        count = 0

        def compute_loss(self, *args, **kwargs):
            self.count += 1
            return super().compute_loss(*args, **kwargs) * (1 + self.count % 5)

    def save(self, *args, **kwargs):
        getattr(super(Keeping, self), save_method)(*args, **kwargs)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        folder.mkdir(exist_ok=True)
        (folder / f"count-{self.args.process_index}.json").write_text(str(self.count))

    def load(self, folder, *args, **kwargs):
        getattr(super(Keeping, self), load_method)(folder, *args, **kwargs)
        if folder:
            file = Path(folder, f"count-{self.args.process_index}.json")
            self.count = json.loads(file.read_text())

    setattr(Keeping, save_method, save)
    setattr(Keeping, load_method, load)
    return Keeping


class Cooling(TrainerCallback, transformers.trainer_callback.ExportableState):
    """It scales the gradients by a number that it has Trainer keep."""

    def __init__(self):
        self.heat = 1.0

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.heat *= 0.8
        next(p for p in model.parameters() if p.grad is not None).grad.mul_(self.heat)

    def state(self):
        return {"args": {}, "attributes": {"heat": self.heat}}


OVERRIDES = [
    ("_save_checkpoint", "_load_optimizer_and_scheduler"),
    ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
    ("_save_rng_state", "_load_from_checkpoint"),
    ("save_model", "_load_from_checkpoint"),
]
COMMON = {
    "gradient_accumulation_steps": [1, 2, 3],
    "optim": ["adamw_torch", "adafactor", "sgd", "rmsprop"],
    "lr_scheduler_type": ["linear", "cosine", "constant_with_warmup", "inverse_sqrt"],
    "dataloader_drop_last": [False, True],
    "save_total_limit": [None, 1],
}
KINDS = {
    "Trainer": {"neftune_noise_alpha": [None, 5], "label_smoothing_factor": [0, 0.1]},
    "SFT": {"neftune_noise_alpha": [None, 5], "loss_type": ["nll", "dft"]},
    "DPO": {"sync_ref_model": [False, True], "ref_model_sync_steps": [2, 3]},
    "GRPO": {
        "use_adaptive_entropy": [False, True],
        "num_iterations": [1, 2],
        "steps_per_generation": [None, None, 4],
        "beta": [0.0, 0.1],
    },
}


@dataclass(frozen=True)
class Recipe:
    kind: str
    arguments: dict
    saved_at: int
    lora: bool = False
    overrides: tuple = ()
    has_callback: bool = False

    def trainer(self, folder, base, *callbacks, **more):
        """``base`` is a folder that holds the pretrained model."""
        settings = getattr(self, f"_{self.kind.lower()}")()
        if self.kind != "Trainer":
            settings["arguments_class"] = getattr(trl, f"{self.kind}Config")
            settings["trainer_class"] = getattr(trl, f"{self.kind}Trainer")
            settings["make_model"] = lambda: str(base)
            settings |= {"bf16": False, "gradient_checkpointing": False}
            settings["given"] |= {"processing_class": tokenizer(), "eval_dataset": None}
            if self.lora:
                settings["given"]["peft_config"] = LoraConfig(r=2, lora_dropout=0.1)
        if self.overrides:
            plain = settings.get("trainer_class", transformers.Trainer)
            settings["trainer_class"] = keeps_a_file(plain, *self.overrides)
        return trainers.make_trainer(
            folder,
            callbacks=[*callbacks, *[Cooling()] * self.has_callback],
            max_steps=STEPS,
            save_steps=self.saved_at,
            restore_callback_states_from_checkpoint=True,
            **settings | self.arguments | more,
        )

    def _trainer(self):
        return {
            "make_model": trainers.lora if self.lora else trainers.gpt2,
            "given": {"data_collator": trainers.noisy_collator},
        }

    def _sft(self):
        return {"given": {"train_dataset": texts("text")}}

    def _dpo(self):
        return {"given": {"train_dataset": texts("prompt", "chosen", "rejected")}}

    def _grpo(self):
        return {
            "given": {"train_dataset": texts("prompt"), "reward_funcs": reward},
            "num_generations": 2,
            "max_completion_length": 3,
            "entropy_coef": 0.01,
            "entropy_target": 9.0,
        }


def draw(seed):
    rng = random.Random(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    arguments = {key: rng.choice(each) for key, each in (COMMON | KINDS[kind]).items()}
    if kind == "GRPO":
        del arguments["dataloader_drop_last"]
    return Recipe(
        kind,
        arguments,
        saved_at=rng.randrange(2, STEPS - 1),
        lora=rng.random() < 0.3 and not arguments.get("sync_ref_model"),
        overrides=rng.choice(OVERRIDES) if rng.random() < 0.4 else (),
        has_callback=rng.random() < 0.3,
    )
