"""The slow imports, made once in the server that ranks fork from."""

import contextlib
import gc
import importlib
import os
from unittest import mock

import accelerate  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

if not torch.cuda.device_count():
    os.environ["DS_ACCELERATOR"] = "cpu"
    # ZeRO imports Muon, whose torch.compile decorators would load all of Inductor.
    with contextlib.suppress(ImportError):
        import deepspeed

        with mock.patch("torch.compile", lambda function: function):
            import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
        import transformers.integrations.deepspeed  # noqa: F401

# accelerate imports datasets to prepare a loader. A GPU machine may lack any of these.
for name in (
    "asyncckpt.checkpointer",
    "asyncckpt.storage.s3",
    "datasets",
    "peft",
    "pytest",
    "tests.support.strategies",
    "transformers.trainer",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

gc.freeze()  # the frameworks collect often, and would walk all of this each time
