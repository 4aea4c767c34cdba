"""The one source of the DeepSpeed configs that sp_train writes: `finetune`'s, `plan`'s and the files in configs/."""

from collections.abc import Mapping
from typing import Any


def zero_config(stage: int, offload: bool = False) -> dict[str, Any]:
    """A config for the Trainer under this ZeRO `stage`. With `offload`, what that stage partitions lives on the host.

    It names no optimizer: DeepSpeed would compile its own, where torch's fused AdamW is already there.
    """
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": "auto"}
    config: dict[str, Any] = {"zero_optimization": zero}
    if stage == 3:
        zero["stage3_prefetch_bucket_size"] = zero["stage3_param_persistence_threshold"] = "auto"
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if offload:
        for key in ("offload_optimizer", "offload_param") if stage == 3 else ("offload_optimizer",):
            zero[key] = {"device": "cpu", "pin_memory": True}
        config["zero_force_ds_cpu_optimizer"] = False
    config |= {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
    }
    return with_fp32_gradients(config)


def with_fp32_gradients(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, with gradients summed in fp32 unless it says otherwise. DeepSpeed would sum them in bf16.

    Below stage 2 that holds only across ranks. For fp32 sums across micro-batches, stage 0 has no optimizer, and stage
    1 takes another one, which writes other checkpoints and applies gradients that are not finite.
    """
    completed = {"communication_data_type": "fp32", **config}
    if config.get("zero_optimization", {}).get("stage", 0) >= 2:
        completed["data_types"] = {"grad_accum_dtype": "fp32", **config.get("data_types", {})}
    return completed
