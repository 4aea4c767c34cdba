"""Stock diffusers transformers against themselves unsharded: 35 tokens and 3 heads, on 2 and 3 ranks."""

import argparse
import copy
import json
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sp_train
from sp_train import BatchMismatchError, SequenceParallelError, UnsupportedModelError
from sp_train.diffusion.model import SHARDING
from tests.diffusion.models import WAN, output_and_gradients, small
from tests.support.npu import emulated_npu, fetch_wheel
from tests.support.parity import assert_exact
from tests.support.traffic import count_traffic

slow = pytest.mark.slow
FAMILIES = {
    "Wan": (WAN, {}),
    "Wan from an image": (WAN, {"image_dim": 1280, "added_kv_proj_dim": 5120}),
    "VACE": ("WanVACETransformer3DModel", {}),
    "HunyuanVideo": ("HunyuanVideoTransformer3DModel", {}),
    "HunyuanVideo from an image": ("HunyuanVideoTransformer3DModel", {"image_condition_type": "token_replace"}),
    "HunyuanVideo 1.5": ("HunyuanVideo15Transformer3DModel", {}),
    "CogVideoX": ("CogVideoXTransformer3DModel", {}),
    "LTX": ("LTXVideoTransformer3DModel", {}),
    "LTX-2": ("LTX2VideoTransformer3DModel", {}),
    "Cosmos": ("CosmosTransformer3DModel", {}),
    "Flux": ("FluxTransformer2DModel", {}),
    "Qwen-Image": ("QwenImageTransformer2DModel", {}),
}
STRATEGIES = ["ulysses", "ring", "allgather"]


def assert_same_step(model, plain, inputs):
    for got, wanted in zip(output_and_gradients(model, inputs), output_and_gradients(plain, inputs), strict=True):
        assert_exact(got, wanted)


def unchecked(model, **options):
    """`test_an_unknown_model_is_checked` covers the check, which would double the time of these tests."""
    sp_train.register_adapter(type(model).__name__, sp_train.Adapter())
    return sp_train.parallelize(copy.deepcopy(model), **options)


def check_family(family):
    sp_train.enable(tile_tokens=16)
    name, config = FAMILIES[family]
    plain = small(name, **config)
    assert all(plain.model.config[key] for key in config)
    model = unchecked(plain.model, strategy=STRATEGIES[(list(FAMILIES).index(family) + dist.get_world_size()) % 3])
    if dist.get_world_size() == 2:
        model.enable_gradient_checkpointing()
    for inputs in plain.cases.values():
        assert_same_step(model, plain.model, inputs)
    assert vars(model)[SHARDING].undivided == set()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("world", [2, 3])
@slow
@pytest.mark.every_case
def test_a_family_is_exact_and_its_blocks_never_gather(ranks, world, family):
    ranks(world, check_family, family)


def check_memory_settings():
    plain = small(WAN)
    inputs, sent = plain.cases["a time step for each token"], {}
    for name, settings, function in [
        ("kept", {}, None),
        ("recomputed", {"keep_attention": False, "offload_activations": True}, None),
        ("offloaded", {"offload_activations": True}, partial(checkpoint, use_reentrant=True)),
        ("not checkpointed", {"keep_activations": 2, "tiled_mlp": True}, None),
    ]:
        sp_train.enable(tile_tokens=16, **settings)
        model = unchecked(plain.model, strategy="ulysses")
        model.enable_gradient_checkpointing(function)
        model = copy.deepcopy(model)
        assert_same_step(model, plain.model, inputs)
        with count_traffic() as traffic, mock.patch.object(functional, "gelu", wraps=functional.gelu) as gelu:
            model(**inputs).sample.sum().backward()
        assert max(call.args[0].shape[:2].numel() for call in gelu.call_args_list) <= 16
        sent[name] = len(traffic.data)
    assert sent["kept"] == sent["offloaded"] == sent["not checkpointed"] < sent["recomputed"]


def test_checkpoints_tiles_and_offload_change_no_result(ranks):
    ranks(2, check_memory_settings)


def check_changes():
    from peft import LoraConfig

    sp_train.enable(tile_tokens=16)
    plain = small(WAN)
    model, inputs = unchecked(plain.model), plain.cases["usual inputs"]
    for one in (model, plain.model):
        torch.manual_seed(0)
        one.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v", "net.2"], init_lora_weights=False))
        one.enable_gradient_checkpointing()
        one.blocks[0].ffn.net[2].register_forward_hook(lambda _, args, out: out + out.roll(1, 1))
        one.blocks[1].register_forward_pre_hook(lambda _, args: (args[0] - args[0].mean(1, True), *args[1:]))
    assert_same_step(model, plain.model, inputs)
    activation = type(model.blocks[1].ffn.net[0])
    with torch.inference_mode(), mock.patch.object(activation, "forward", lambda self, x: self.proj(x).flip(1)):
        torch.testing.assert_close(model(**inputs).sample, plain.model(**inputs).sample)

    exact = output_and_gradients(plain.model, inputs)[1]
    halves = {name: x.bfloat16() if name != "timestep" else x for name, x in inputs.items()}
    ours, theirs = (output_and_gradients(one.bfloat16(), halves)[1] for one in (model, plain.model))
    errors = [torch.cat([got[name] - exact[name] for name in exact]).norm() for got in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]


def test_lora_and_hooks_that_mix_tokens_are_exact_and_bf16_is_as_good_as_plain(ranks):
    ranks(2, check_changes)


def check_compiled():
    sp_train.enable()
    plain = small(WAN)
    model = unchecked(plain.model)
    model.compile_repeated_blocks(backend="eager")
    model.enable_gradient_checkpointing()
    model.compile(backend="eager")
    assert_same_step(model, plain.model, plain.cases["a time step for each token"])
    assert vars(model)[SHARDING].undivided == set()


@slow
def test_compiled_blocks_are_exact(ranks):
    ranks(2, check_compiled)


def check_ascend():
    sp_train.enable(kernel="ascend")
    plain = small("HunyuanVideo15Transformer3DModel")
    with emulated_npu() as npu:
        assert_same_step(unchecked(plain.model), plain.model, plain.cases["usual inputs"])
    assert "npu_fusion_attention_grad" in npu.calls


@pytest.mark.ascend
def test_masked_joint_attention_runs_on_the_ascend_kernel(ranks):
    fetch_wheel()
    ranks(2, check_ascend)


class Largest(TorchDispatchMode):
    """The most bytes in any one storage, and what made it."""

    largest = 0, ""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not out.is_meta and not func.is_view:
            self.largest = max(self.largest, (out.untyped_storage().nbytes(), f"{func} {list(out.shape)}"))
        return out


def check_no_square():
    sp_train.enable()
    plain = small("HunyuanVideo15Transformer3DModel")
    latents = torch.ones(2, 65, 4, 28, 28)  # 3,136 tokens
    inputs, model = plain.cases["usual inputs"] | {"hidden_states": latents}, unchecked(plain.model)
    with torch.no_grad(), Largest() as meter:
        model(**inputs)
    assert meter.largest[0] < 3136**2, meter.largest


@slow
def test_a_text_mask_never_becomes_a_tokens_by_tokens_tensor(ranks):
    ranks(2, check_no_square)


def check_errors():
    from peft import LoraConfig

    sp_train.enable()
    plain = small(WAN)
    model, inputs = unchecked(plain.model), plain.cases["usual inputs"]
    for name in ("hidden_states", "timestep"):
        with pytest.raises(BatchMismatchError, match=f"differ in {name}. .*manual_seed"):
            model(**inputs | {name: inputs[name] + dist.get_rank()})
    model.add_adapter(LoraConfig(r=2, target_modules=["to_k"], lora_dropout=0.5))
    torch.manual_seed(0)
    model.train()(**inputs)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(BatchMismatchError, match="draws random numbers"):
        model(**inputs)
    model.blocks[1].attn1.processor._attention_backend = "flash"  # the setter needs the package
    with pytest.raises(UnsupportedModelError, match=r"blocks.1.attn1 .* backend 'flash'.* set_attention_backend"):
        model(**inputs)
    with pytest.raises(SequenceParallelError, match="Did you mean 'ring'"):
        sp_train.parallelize(plain.model, strategy="rign")
    with pytest.raises(SequenceParallelError, match="Call parallelize on each transformer"):
        sp_train.parallelize(torch.nn.ModuleList([plain.model, model]))


def test_mistakes_are_named_on_every_rank(ranks):
    ranks(2, check_errors)


def check_unknown_models(folder):
    import diffusers

    from sp_train.cli.verify import add_arguments, verify

    class Counting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * x.as_subclass(torch.Tensor).shape[1]

    class Changed(diffusers.WanTransformer3DModel):
        def __init__(self, **config):
            super().__init__(num_layers=2, num_attention_heads=3, attention_head_dim=32, ffn_dim=8)
            self.blocks[1].attn1.to_v = Counting(96, 96)

    class NeedsMore(diffusers.WanTransformer3DModel):
        def forward(self, hidden_states, camera):
            raise NotImplementedError

    sp_train.enable()
    with torch.device("meta"):
        real, wrong, unbuilt = diffusers.WanTransformer3DModel(num_layers=1), Changed(), NeedsMore(num_layers=1)
        flex = diffusers.AnyFlowFARTransformer3DModel(num_layers=1)
    assert SHARDING in vars(sp_train.parallelize(sp_train.parallelize(real)))
    for model, message in [
        (wrong, r"blocks.1.attn1.to_v \(Counting\) gives another result"),
        (unbuilt, "no shrunken copy .*'camera'.*register_adapter"),
        (flex, r"blocks.0.attn1 \(AnyFlowAttention\) uses the attention backend 'flex'"),
    ]:
        with pytest.raises(UnsupportedModelError, match=message):
            sp_train.parallelize(model)
    add_arguments(parser := argparse.ArgumentParser())
    return verify(parser.parse_args([str(folder), "--strategy=ring"]))


@slow
def test_an_unknown_model_is_checked(ranks, tmp_path):
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer/config.json").write_text(json.dumps({"_class_name": "MochiTransformer3DModel"}))
    assert ranks(2, check_unknown_models, tmp_path) == [0, 0]
