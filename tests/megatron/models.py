"""One step of a tiny Megatron GPT, with stock attention and with sp_train's."""

import re
import zlib
from dataclasses import fields
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention

from recipes import megatron_gpt as recipe
from sp_train.megatron import parallelize_spec

TOKENS, DOCUMENTS, SAMPLES = 27, (0, 11, 12, 27), 4  # no length is a multiple of anything that Megatron needs
SETTINGS = {field.name for field in fields(TransformerConfig)}
HAS_SINKS = "softmax_type" in SETTINGS


def configure(tp, cp, **options):
    parallel_state.destroy_model_parallel()
    parallel_state._EMBEDDING_GLOBAL_RANKS = parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = []  # 0.12 keeps them
    pp, ep = options.get("pipeline_model_parallel_size", 1), options.get("expert_model_parallel_size", 1)
    parallel_state.initialize_model_parallel(tp, pp, context_parallel_size=cp, expert_model_parallel_size=ep)
    defaults = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "init_method_std": 0.3,  # of the sinks
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": finalize_model_grads,
        "hierarchical_context_parallel_sizes": [2, 2] if cp == 4 else None,
    }
    kind = MLATransformerConfig if options.get("multi_latent_attention") else TransformerConfig
    return kind(tensor_model_parallel_size=tp, context_parallel_size=cp, **defaults | options)


def build(config, attention):
    """This rank's pipeline stage. `attention` is applied to the spec."""
    spec = get_gpt_layer_local_spec(config.num_moe_experts, multi_latent_attention=config.multi_latent_attention)
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    torch.manual_seed(0)
    stage = {"pre_process": first, "post_process": last, "position_embedding_type": "rope"}
    return initialize(GPTModel(config, attention(spec), recipe.VOCABULARY, 64, **stage))


def named_parameters(gpt):
    """By their names in the whole model. A stage numbers its own layers from 0, and a rank its own experts."""

    def whole(match):
        layer = gpt.decoder.layers[int(match[1])]
        expert = f".mlp.experts.local_experts.{layer.mlp.local_expert_indices[int(match[2])]}" if match[2] else ""
        return f"layers.{layer.layer_number - 1}{expert}"

    pattern = r"layers\.(\d+)(?:\.mlp\.experts\.local_experts\.(\d+))?"
    return {re.sub(pattern, whole, name): parameter for name, parameter in gpt.named_parameters()}


def initialize(gpt):
    """The same weights however the model is divided, and large ones, so that attention is far from uniform."""
    for name, parameter in named_parameters(gpt).items():
        if parameter.ndim > 1:
            part = parallel_state.get_tensor_model_parallel_rank() * getattr(parameter, "tensor_model_parallel", False)
            parameter.data.normal_(std=0.3, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + part))
    return gpt


class _StockAttention(DotProductAttention):
    """Latent attention passes two widths, which only Transformer Engine's takes."""

    def __init__(self, k_channels=None, v_channels=None, **arguments):
        super().__init__(**arguments)


def _stock_spec(spec):
    assert spec.submodules.self_attention.submodules.core_attention is DotProductAttention
    spec.submodules.self_attention.submodules.core_attention = _StockAttention
    return spec


def samples():
    """Labels are spread unevenly, so that any average but the per-token one shows."""
    generator = torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(recipe.VOCABULARY, (2, SAMPLES, TOKENS), generator=generator)
    loss_mask = (torch.arange(TOKENS) >= 6 * torch.arange(SAMPLES)[:, None]).float()
    return {"tokens": tokens, "labels": labels, "loss_mask": loss_mask}


def hidden_keys(tokens, window=None):
    behind = torch.arange(tokens)[:, None] - torch.arange(tokens)
    return ((behind < 0) | (behind > (window[0] if window else tokens)))[None, None]


def stock(tp, documents, **options):
    """Stock attention on each document alone, under plain autograd: no context parallelism, DDP or schedule."""
    window = None if HAS_SINKS else options.pop("window_size", None)  # older stock attention needs it as a mask
    dividing = ("cp_", "recompute_", "pipeline_", "expert_model_")
    options = {name: value for name, value in options.items() if not name.startswith(dividing)}
    model, batch, total = build(configure(tp, 1, **options), _stock_spec), samples(), 0
    for start, end in pairwise(documents):
        tokens, labels, loss_mask = (x[:, start:end].contiguous() for x in batch.values())
        positions = torch.arange(end - start).expand_as(tokens)
        total += (model(tokens, positions, hidden_keys(end - start, window), labels=labels) * loss_mask).sum()
    loss = total / batch["loss_mask"].sum()
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in named_parameters(model).items()}


def ours(tp, cp, extra, rows=2, attention=parallelize_spec, **options):
    """One step of Megatron's DDP and schedule over the same samples."""
    config = configure(tp, cp, **options)
    gpt, rows = build(config, attention), 1 if "cu_seqlens" in extra else rows
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    groups, index = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    starts = range(index * rows, SAMPLES, groups * rows)
    reports = get_forward_backward_func()(
        forward_step_func=partial(recipe.forward_step, config),
        data_iterator=({name: x[at : at + rows] for name, x in samples().items()} | extra for at in starts),
        model=model,
        num_microbatches=len(starts),
        seq_length=TOKENS,
        micro_batch_size=rows,
    )
    totals = sum((report["lm loss"] for report in reports), torch.zeros(2))  # only the last stage has any
    dist.all_reduce(totals)
    return totals[0] / totals[1], {name: parameter.main_grad for name, parameter in named_parameters(gpt).items()}


def assert_exact(result, expected):
    (loss, grads), (expected_loss, expected_grads) = result, expected
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0)
    held = [None] * dist.get_world_size()
    dist.all_gather_object(held, set(grads))
    assert set().union(*held) == expected_grads.keys()
    whole = torch.cat([grad.flatten() for grad in expected_grads.values()]).norm()
    for name, grad in grads.items():
        assert (grad - expected_grads[name]).norm() <= 1e-5 * expected_grads[name].norm() + 1e-7 * whole, name


def matches_stock(tp, cp, packed, **options):
    extra = {"cu_seqlens": torch.tensor(DOCUMENTS)} if packed else {}
    assert_exact(ours(tp, cp, extra, **options), stock(tp, DOCUMENTS if packed else (0, TOKENS), **options))
