"""Divided experts: what does not go with them, and LoRA on them.

transformers divides the frozen base as it loads. The adapters of linear layers are small, so each rank has them whole.
The experts' adapters are divided as the experts are.
"""

from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from sp_train.compat.patching import intercept, shadowed
from sp_train.finetune.recipe import Recipe, RecipeError
from sp_train.models.loading.source import ModelSource
from sp_train.models.parts import output_layer
from sp_train.planning.experts import check_ep_size
from sp_train.planning.shape import ModelShape

_ADAPTER = "default"  # peft's name for it
_EXPERTS_AXIS, _COPIES_AXIS = "ep", "efsdp"  # transformers' names for the axes of the experts' device mesh


def check_division(
    recipe: Recipe, source: ModelSource, skeleton: Any, shape: ModelShape, training: dict[str, Any]
) -> None:
    """Refuses what does not go with divided experts, before any weights load."""
    check_ep_size(shape, recipe.ep_size, dist.get_world_size())
    obstacles = {
        "QLoRA: FSDP2 does not shard 4-bit weights here. Use --lora": recipe.qlora is not None,
        "fp16: FSDP2 has no loss scale here. Use bf16": training.get("fp16"),
        "quantized weights. Start from the model in bf16": getattr(source.config, "quantization_config", None),
        "an adapter that reads or copies weights of the base, of which a rank has only a share. Use plain LoRA on "
        "linear layers and experts": hasattr(skeleton, "peft_config") and not _is_plain_lora(skeleton, recipe),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise RecipeError(f"ep_size={recipe.ep_size} cannot be used with {obstacle}.")


def check_new_tokens(source: ModelSource, adapter: Any) -> None:
    rows = source.skeleton.get_input_embeddings().num_embeddings
    if (needed := source.changes.vocab_size or 0) > rows:
        raise RecipeError(
            f"The new tokens need {needed:,} rows of embeddings, and under ep_size the model's {rows:,} cannot grow. "
            "Call resize_token_embeddings on the model, save it, and start from that."
        )
    if getattr(adapter, "trainable_token_indices", None):
        raise RecipeError("Under ep_size, LoRA cannot train the rows of new tokens. Leave them out, or leave out LoRA.")


def divide_adapter(model: nn.Module) -> None:
    """Leaves each rank the adapters of its own experts, and has the experts add them to their weights."""
    for wrapper in _experts_wrappers(model):
        experts, mesh = wrapper.get_base_layer(), wrapper.get_param().device_mesh[_EXPERTS_AXIS]
        down, up = wrapper.lora_A[_ADAPTER], wrapper.lora_B[_ADAPTER]
        # peft has them as [experts * rank, in] and [out, rank * experts].
        for layer, whole, axis in ((down, down.weight, 0), (up, up.weight.unflatten(1, (-1, wrapper.num_experts)), 2)):
            share = distribute_tensor(whole.detach(), mesh, [Shard(axis)], src_data_rank=None)
            layer.weight = nn.Parameter(share.clone(), layer.weight.requires_grad)
        # peft would add the adapter out here, before FSDP has gathered the experts' weights.
        intercept(wrapper, _pass_on)
        wrappers = vars(experts).setdefault("_sp_train_adapters", [])
        wrappers.append(wrapper)
        intercept(experts, _with_adapters)


def average_adapter_gradients(model: nn.Module) -> None:
    """The mean over the job, which FSDP takes only for its own weights. An expert has seen the tokens of many ranks."""
    wrappers = _experts_wrappers(model)
    copies = wrappers[0].get_param().device_mesh[_COPIES_AXIS].get_group() if wrappers else None
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        if weight.grad is None:  # as in a tower, on a rank with no images
            assert not isinstance(weight, DTensor), "every rank runs its experts, so their adapters have a gradient"
            weight.grad = torch.zeros_like(weight)
        own, ranks = (weight.grad.to_local(), copies) if isinstance(weight.grad, DTensor) else (weight.grad, None)
        dist.all_reduce(own.div_(dist.get_world_size()), group=ranks)


def in_peft_layout(name: str, whole: Tensor) -> Tensor:
    return whole.flatten(1) if ".lora_B." in name else whole


def _pass_on(wrapper: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.base_layer(*args, **kwargs)


def _with_adapters(experts: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for wrapper in vars(experts)["_sp_train_adapters"]:
            if not wrapper.disable_adapters:
                stack.enter_context(shadowed(experts, wrapper.parameter_name, _adapted_weight(experts, wrapper)))
        return forward(*args, **kwargs)


def _adapted_weight(experts: Any, wrapper: Any) -> Tensor:
    weight = getattr(experts, wrapper.parameter_name).to_local()  # [own experts, out, in], or transposed
    # Cast first: tiled layers find these weights by the operators that take them, and `to_local` is none.
    down = wrapper.lora_A[_ADAPTER].weight.to(weight.dtype).to_local().unflatten(0, (len(weight), -1))
    up = wrapper.lora_B[_ADAPTER].weight.to(weight.dtype).to_local().permute(2, 0, 1)
    left, right = (down.mT, up.mT) if getattr(experts, "is_transposed", False) else (up, down)
    return torch.baddbmm(weight, left, right, alpha=wrapper.scaling[_ADAPTER])


def _experts_wrappers(model: nn.Module) -> list[Any]:
    from peft.tuners.lora.layer import ParamWrapper

    return [module for module in model.modules() if isinstance(module, ParamWrapper)]


def _is_plain_lora(skeleton: Any, recipe: Recipe) -> bool:
    trained = [name for name, weight in skeleton.named_parameters() if weight.requires_grad]
    return (
        all(".lora_A." in name or ".lora_B." in name for name in trained)
        and all(wrapper.num_experts > 1 for wrapper in _experts_wrappers(skeleton))
        and not hasattr(output_layer(skeleton), "lora_A")
        and (recipe.lora or {}).get("init_lora_weights", True) in (True, False, "gaussian")
    )
