"""Real Trainers and DeepSpeed engines on the reused test ranks."""

import contextlib
import os

import huggingface_hub.constants
import torch
from accelerate.state import AcceleratorState, GradientState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.support.parity import assert_exact, text_batch


def fresh_engines():
    """Forgets the last run's process-wide state, and spares DeepSpeed a long build of its shared-memory operator."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer that it makes
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()


def zero(stage, **more):
    partitioning = {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000, **(partitioning if stage == 3 else {})},
        **more,
    }


def arguments(folder, **more):
    """SGD, because Adam magnifies rounding in gradients that are truly zero."""
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 0.5,
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        **more,
    }


def samples(count):
    """Of unequal lengths, and with unequal shares of labels."""
    rows = []
    for seed in range(count):
        ids = text_batch([4 + seed * 7 % 19], seed=seed)["input_ids"][0]
        rows.append(
            {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < len(ids) - 1 - seed % 9, -100)}
        )
    return rows


def collate(rows, length=24):
    def padded(key, value):
        return torch.stack(
            [torch.nn.functional.pad(row[key], (0, length - len(row[key])), value=value) for row in rows]
        )

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": padded("labels", -100)}


def whole_weights(model):
    """By name, gathered from ZeRO-3 or FSDP."""
    gathering = contextlib.nullcontext()
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        import deepspeed

        gathering = deepspeed.zero.GatheredParameters(list(model.parameters()))
    with gathering:
        return {
            name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().float().clone()
            for name, p in model.named_parameters()
        }


def assert_same_training(got, wanted, start):
    """The weights are exact, and so that this says something, they have moved a thousand times that far."""
    assert_exact(got, wanted)
    moved = torch.stack([(wanted[name] - start[name]).norm() for name in wanted]).norm()
    assert moved > 1e-2 * torch.stack([weight.norm() for weight in start.values()]).norm()
