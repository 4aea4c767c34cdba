"""What test_megatron.py runs on each rank, once a version of Megatron has been made importable there.

A check returns a reason if this version lacks what it is about.
"""

import inspect
import re
from dataclasses import make_dataclass
from pathlib import Path
from unittest.mock import patch

import megatron.core
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.utils import get_batch_on_this_cp_rank

from recipes import megatron_gpt as recipe
from sp_train import BatchMismatchError, SequenceParallelError
from sp_train.megatron import core_attention, parallelize_spec, split_batch, token_loss
from sp_train.megatron.config import APPLIED, HARMLESS, OF_ATTENTION
from tests.megatron.models import (
    DOCUMENTS,
    HAS_SINKS,
    SAMPLES,
    SETTINGS,
    TOKENS,
    assert_exact,
    configure,
    hidden_keys,
    initialize,
    matches_stock,
    ours,
    samples,
    stock,
)
from tests.support.traffic import count_traffic


def sinks_and_alternating_windows_match_stock():
    if not HAS_SINKS:
        assert "softmax_offset" not in attention(configure(2, 2)).state_dict()
        return
    matches_stock(2, 2, True, softmax_type="learnable", window_size=(4, 0), window_attn_skip_freq=2)
    matches_stock(1, 2, False, softmax_type="off-by-one", window_size=(4, 0), window_attn_skip_freq=[0, 1])
    saved = attention(configure(2, 2, softmax_type="learnable")).sharded_state_dict()["softmax_offset"]
    assert saved.data.tensor_model_parallel  # so that gradient clipping counts every rank's
    assert (saved.global_shape, saved.global_offset) == ((4,), (2 * parallel_state.get_tensor_model_parallel_rank(),))


def a_mask_of_documents_matches_stock():
    """Rotary scores depend only on distance, so a document in the middle of a row gives what it gives alone."""
    document = torch.bucketize(torch.arange(TOKENS), torch.tensor(DOCUMENTS), right=True)
    mask = hidden_keys(TOKENS) | (document[:, None] != document)
    assert_exact(ours(2, 2, {"attention_mask": mask}, cp_comm_type="a2a"), stock(2, DOCUMENTS))


def pipeline_stages_match_stock():
    stages = {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32}
    for packed in (False, True):
        matches_stock(1, 2, packed, **stages, variable_seq_lengths=True, moe_token_dispatcher_type="alltoall")
    config = configure(1, 2, **stages)
    assert split_batch({"tokens": torch.ones(2, 28)}, config)["tokens"].shape == (
        2,
        28 // 2,
    )  # as the next stage expects
    with pytest.raises(SequenceParallelError, match=r"pads 27 tokens to 28.* variable_seq_lengths=True"):
        split_batch(samples(), config)


def soft_capping_matches_stock():
    if "attn_logit_softcapping" not in SETTINGS:
        return "it has no soft-capping"
    matches_stock(1, 4, True, attn_logit_softcapping=1.5)
    matches_stock(2, 2, False, attn_logit_softcapping=1.5, apply_query_key_layer_scaling=True, cp_comm_type="a2a")


LATENT = {"multi_latent_attention": True, "num_query_groups": 4, "q_lora_rank": 16, "kv_lora_rank": 12}
LATENT |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 8, "kv_channels": 8, "add_bias_linear": False}
EXPERTS = {"num_moe_experts": 4, "moe_token_dispatcher_type": "alltoall", "add_bias_linear": False}


def latent_attention_matches_stock():
    matches_stock(1, 4, False, **LATENT, cp_comm_type="a2a")
    if megatron.core.__version__.startswith("0.12"):
        with pytest.raises(SequenceParallelError, match="latent attention"):
            split_batch({"tokens": torch.ones(1, TOKENS), "cu_seqlens": DOCUMENTS}, configure(1, 2, **LATENT))
    else:
        matches_stock(1, 2, True, **LATENT, rope_type="rope")


def experts_match_stock():
    stages = {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32, "variable_seq_lengths": True}
    matches_stock(1, 2, True, **EXPERTS, **stages, expert_model_parallel_size=2)

    gathering = EXPERTS | {"moe_token_dispatcher_type": "allgather", "expert_model_parallel_size": 4}
    packed = {"tokens": torch.ones(1, TOKENS), "cu_seqlens": DOCUMENTS}
    for options, message in (EXPERTS | {"moe_expert_capacity_factor": 1.0}, "capacity"), (gathering, "alltoall"):
        with pytest.raises(SequenceParallelError, match=message):
            split_batch(packed, configure(1, 2, **options))

    balanced = EXPERTS | {"moe_aux_loss_coeff": 1.0}
    if "padding_mask" in inspect.signature(GPTModel.forward).parameters:  # then padding is no part of the balance
        assert_exact(
            ours(1, 2, {}, rows=1, **balanced), ours(1, 1, {}, rows=1, attention=lambda spec: spec, **balanced)
        )
    else:
        with pytest.raises(SequenceParallelError, match="balance the experts over the padding"):
            split_batch(packed, configure(1, 2, **balanced))


def recomputation_repeats_dropout():
    plain, recomputed = (ours(2, 2, {}, attention_dropout=0.5, recompute_granularity=x) for x in (None, "selective"))
    assert_exact(recomputed, plain)
    assert not torch.isclose(plain[0], ours(2, 2, {})[0])


def the_example_in_the_docs_matches_stock():
    page = (Path(__file__).parents[2] / "docs/megatron.md").read_text()
    wanted, _ = stock(1, (0, TOKENS))
    plain = configure(1, 4)
    kept = ("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "init_method_std")
    kept += ("hidden_dropout", "attention_dropout", "use_cpu_initialization")
    names = {"architecture": {name: getattr(plain, name) for name in kept}, "vocabulary": recipe.VOCABULARY}
    names |= vars(recipe) | {"tokens": 64}
    exec(page.split("```python\n")[1].partition("```")[0], names)
    losses, reduce = names["forward_step"](iter([samples()]), initialize(names["model"]))
    totals = reduce(losses)[2]["lm loss"].clone()
    dist.all_reduce(totals)
    torch.testing.assert_close(totals[0] / totals[1], wanted, rtol=1e-5, atol=0)


def attention(config, **keywords):
    return core_attention.CoreAttention(config, 1, AttnMaskType.causal, "self", **keywords)


def comm_types_pick_their_strategy():
    config, x = configure(1, 4), torch.randn(6, 2, 4, 8)
    for comm_type, layout, collectives in [
        ("a2a", "ulysses 4", 2),
        ("all_gather", "allgather 4", 1),
        ("p2p", "ring 4", 3),
        (None, "ring 4", 3),
        ("a2a+p2p", "ulysses 2 x ring 2", 3),
    ]:
        module = attention(config, cp_comm_type=comm_type)
        with patch.object(core_attention, "attend", wraps=core_attention.attend) as spy, count_traffic() as traffic:
            assert module(x, x, x, None).shape == (6, 2, 32)
        assert (str(spy.call_args.args[3].layout), len(traffic.data), traffic.metadata) == (layout, collectives, [])

    # Lengths are read from the device once, and again if they have been changed in place.
    cu_seqlens = torch.tensor([0, 8])
    assert core_attention._on_host("", cu_seqlens) is core_attention._on_host("", cu_seqlens)
    assert core_attention._on_host("", cu_seqlens.mul_(2)) == (0, 16)

    # A micro-batch may bring a group of its own.
    module = attention(config)
    config = configure(1, 2)
    params = split_batch({"tokens": torch.zeros(1, 11), "cu_seqlens": [0, 11]}, config)["packed_seq_params"]
    expected = attention(config)(*[x[:, 0]] * 3, None, packed_seq_params=params)
    params.cp_group = parallel_state.get_context_parallel_group()
    assert torch.equal(module(*[x[:, 0]] * 3, None, packed_seq_params=params), expected)


def batches_split_as_megatron_splits_them():
    config = configure(1, 2)
    batch = {name: x[:, :24] for name, x in samples().items()}
    batch |= {"position_ids": torch.arange(24).expand(SAMPLES, -1), "attention_mask": hidden_keys(24)}
    local = split_batch(batch | {"source": "web"}, config)
    assert (local.pop("source"), local.pop("packed_seq_params")) == ("web", None)
    newer = {"dynamic_cp": False, "cp_group": parallel_state.get_context_parallel_group()}
    keywords = newer if "dynamic_cp" in inspect.signature(get_batch_on_this_cp_rank).parameters else {}
    torch.testing.assert_close(local, get_batch_on_this_cp_rank(dict(batch), **keywords))

    config = configure(2, 2, sequence_parallel=True)
    local = split_batch(
        {"tokens": torch.ones(1, 12), "labels": torch.arange(-3, 9)[None], "cu_seqlens": [0, 3, 12]}, config
    )
    assert local["packed_seq_params"].cu_seqlens_q_padded.tolist() == [0, 8, 24]
    positions, counted = [([0, 1, 0, 0, 0, 1, 2, 3, 0, 0, 0, 0], 4), ([2, 0, 0, 0, 4, 5, 6, 7, 8, 0, 0, 0], 5)][
        parallel_state.get_context_parallel_rank()
    ]
    assert (local["position_ids"].tolist(), local["loss_mask"].sum()) == ([positions], counted)


def wrong_settings_are_refused():
    spec, x, ones = get_gpt_layer_local_spec(), torch.randn(6, 1, 4, 8), torch.ones(1, 6, requires_grad=True)
    block = parallelize_spec(TransformerBlockSubmodules([spec, spec]))
    cores = [layer.submodules.self_attention.submodules.core_attention for layer in (spec, *block.layer_specs)]
    assert [getattr(core, "module", core) for core in cores] == [
        DotProductAttention,
        *[core_attention.CoreAttention] * 2,
    ]

    sparse = get_gpt_layer_local_spec()
    sparse.submodules.self_attention.submodules.core_attention = ModuleSpec(torch.nn.Identity)
    holes = torch.zeros(1, 1, 6, 12, dtype=torch.bool)
    config = configure(1, 2)
    holes[..., 4] = parallel_state.get_context_parallel_rank() == 1
    bidirectional = core_attention.CoreAttention(configure(1, 2), 1, AttnMaskType.no_mask, "self").config
    for function, message in [
        (lambda: split_batch(samples(), bidirectional), "would see the padding"),
        (lambda: token_loss(ones, ones, configure(1, 2, calculate_per_token_loss=False)), "calculate_per_token_loss"),
        (lambda: token_loss(ones, ones, configure(1, 2, finalize_model_grads_func=None)), "finalize_model_grads"),
        (lambda: token_loss(ones, ones.T, config), "loss_mask must be"),
        (lambda: parallelize_spec(spec.submodules.mlp), "no core_attention"),
        (lambda: parallelize_spec(sparse), "core_attention is torch.nn.modules.linear.Identity"),
        (lambda: parallelize_spec(spec, kernel="flahs2"), "Did you mean 'flash2'"),
        (lambda: attention(config, cp_comm_type="allgather"), "Did you mean 'all_gather'"),
        (lambda: attention(config, cp_comm_type="a2a+p2p"), "hierarchical_context_parallel_sizes"),
        (lambda: attention(config)(x[:5], x[:5], x[:5], None), "multiple of 4"),
        (lambda: attention(config)(x, x, x, holes), "one unbroken run"),
        (lambda: attention(config)(x, x, x, hidden_keys(12)), r"of shape \[1 or 1, 1, 6, 12\]"),
        (lambda: attention(config)(x, x, x, None, attention_bias=x), "attention_bias"),
        (lambda: split_batch(samples() | {"cu_seqlens": DOCUMENTS}, config), r"tokens must be \[1, 27\]"),
        (lambda: split_batch(samples() | {"labels": ones}, config), "labels"),
    ]:
        with pytest.raises(SequenceParallelError, match=message):
            function()
    with pytest.raises(BatchMismatchError, match="differ in labels"):
        split_batch(samples() | {"labels": samples()["labels"] + dist.get_rank()}, config)
    if not HAS_SINKS:
        with pytest.raises(SequenceParallelError, match="mtp_num_layers"):
            attention(configure(1, 2, mtp_num_layers=1))


def attention_settings_are_applied_harmless_or_refused():
    config = configure(1, 2)
    for name in SETTINGS & {"qk_clip", "log_max_attention_logit", "fp8_dot_product_attention", "attention_cp_layout"}:
        with (
            patch.object(config, name, "on"),
            pytest.raises(SequenceParallelError, match=f"{name}='on' is an attention"),
        ):
            attention(config)
    future = make_dataclass("Future", [("attn_temperature", float, 1.0)], bases=(TransformerConfig,))
    shape = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "context_parallel_size": 2}
    attention(future(**shape))
    with pytest.raises(SequenceParallelError, match=r"attn_temperature=2.0 .* Leave it at 1.0"):
        attention(future(**shape, attn_temperature=2.0))

    # Whatever Megatron's own two attentions read is in a list, or has a name that gets it refused.
    extension = (Path(megatron.core.__file__).parent / "extensions/transformer_engine.py").read_text()
    sources = (
        inspect.getsource(DotProductAttention) + re.search(r"(?s)class TEDotProductAttention.*?\n\n\n", extension)[0]
    )
    read = set(re.findall(r"config\.(\w+)", sources)) & SETTINGS
    shown_by_the_tensors = {"apply_rope_fusion", "bf16", "fp16", "kv_channels", "num_query_groups", "sequence_parallel"}
    applied = {
        "deterministic_mode",
        "init_method",
        "params_dtype",
        "perform_initialization",
        "tensor_model_parallel_size",
    }
    assert {name for name in read if not OF_ATTENTION.match(name)} <= shown_by_the_tensors | applied
    assert "attention_dropout" in read and all(map(OF_ATTENTION.match, APPLIED | HARMLESS))


def the_recipe_learns_the_same_at_any_context_size():
    histories = []
    for sizes in ("--tensor-parallel 2 --context-parallel 1", "--tensor-parallel 1 --context-parallel 2"):
        parallel_state.destroy_model_parallel()
        histories.append(recipe.train(recipe.parse(f"{sizes} --tokens 50 --steps 4".split()), "cpu"))
    assert histories[0] == pytest.approx(histories[1], rel=1e-4)
    assert histories[1][-1] < 0.9 * histories[1][0]
