"""Trains a diffusers LoRA with an EMA, and exports both. Run it again, and it resumes.

    accelerate launch examples/diffusers_lora.py --output-dir lora

It is laid out as diffusers' training scripts are. The UNet is small and random, and so
are the latents and prompts. It needs diffusers and peft. docs/recipes.md explains it.
"""

import argparse
import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from peft import LoraConfig
from torch.utils.data import DataLoader, TensorDataset

from asyncckpt import AsyncCheckpointer, export

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--output-dir", default="lora", help="a folder or a bucket's URL")
parser.add_argument("--max-train-steps", type=int, default=20)
parser.add_argument("--checkpointing-steps", type=int, default=5)
args = parser.parse_args()

accelerator = Accelerator(
    gradient_accumulation_steps=2, cpu=not torch.cuda.is_available()
)
set_seed(0)
# For a real one: UNet2DConditionModel.from_pretrained(name, subfolder="unet")
unet = UNet2DConditionModel(
    block_out_channels=(8, 16),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    layers_per_block=1,
    cross_attention_dim=8,
    norm_num_groups=4,
).requires_grad_(False)
unet.add_adapter(
    LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
)
noise_scheduler = DDPMScheduler()
dataset = TensorDataset(torch.randn(24, 4, 8, 8), torch.randn(24, 3, 8))
loader = DataLoader(dataset, batch_size=2, shuffle=True)
optimizer = torch.optim.AdamW([p for p in unet.parameters() if p.requires_grad], 1e-2)
# accelerate steps the scheduler once for each process.
total = args.max_train_steps * accelerator.num_processes
lr_scheduler = get_scheduler("cosine", optimizer, None, total // 10, total)
unet, optimizer, loader, lr_scheduler = accelerator.prepare(
    unet, optimizer, loader, lr_scheduler
)
lora_layers = [p for p in unet.parameters() if p.requires_grad]
ema = EMAModel(lora_layers, decay=0.99)
accelerator.register_for_checkpointing(ema)  # in place of the save and load hooks
set_seed(0, device_specific=True)

run = os.path.join(args.output_dir, "checkpoints")
with AsyncCheckpointer(accelerator, run, keep_last=2) as checkpointer:
    resumed = checkpointer.load()  # in place of --resume_from_checkpoint latest
    global_step = resumed.step if resumed else 0
    batches = checkpointer.batches(loader, epochs=1_000_000)
    while global_step < args.max_train_steps:
        latents, prompts = next(batches)
        with accelerator.accumulate(unet):
            noise = torch.randn_like(latents)
            timesteps = torch.randint(1000, (len(latents),), device=latents.device)
            noisy = noise_scheduler.add_noise(latents, noise, timesteps)
            loss = (unet(noisy, timesteps, prompts).sample - noise).square().mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(lora_layers, 1.0)
            optimizer.step()
            lr_scheduler.step()
            optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        ema.step(lora_layers)
        global_step += 1
        accelerator.print(f"step {global_step}: loss {loss.item():.6f}", flush=True)
        is_last = global_step == args.max_train_steps
        if is_last or global_step % args.checkpointing_steps == 0:
            checkpointer.save(global_step)  # on every rank, not only the main one

if accelerator.is_main_process:  # Each folder opens with pipeline.load_lora_weights.
    export(run, os.path.join(args.output_dir, "last"), overwrite=True)
    export(run, os.path.join(args.output_dir, "ema"), model="object", overwrite=True)
accelerator.end_training()
