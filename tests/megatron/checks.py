"""What test_megatron.py runs on each rank, once a version of Megatron has been made importable there."""

from dataclasses import fields
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.utils import get_batch_on_this_cp_rank

from recipes import megatron_gpt as recipe
from sp_train import BatchMismatchError, SequenceParallelError
from sp_train.megatron import core_attention, parallelize_spec, split_batch, token_loss
from tests.support.traffic import count_traffic

TOKENS, DOCUMENTS, SAMPLES = 27, (0, 11, 12, 27), 4  # no length is a multiple of anything that Megatron needs
HAS_SINKS = "softmax_type" in {field.name for field in fields(TransformerConfig)}


def configure(tp, cp, **options):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp)
    defaults = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "init_method_std": 0.3,  # so that attention is far from uniform
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": finalize_model_grads,
        "hierarchical_context_parallel_sizes": [2, 2] if cp == 4 else None,
    }
    return TransformerConfig(tensor_model_parallel_size=tp, context_parallel_size=cp, **defaults | options)


def build(config, spec):
    torch.manual_seed(0)
    return GPTModel(config, spec, recipe.VOCABULARY, 64, position_embedding_type="rope")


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
    options = {name: value for name, value in options.items() if not name.startswith(("cp_", "recompute_"))}
    model, batch, total = build(configure(tp, 1, **options), get_gpt_layer_local_spec()), samples(), 0
    assert isinstance(model.decoder.layers[0].self_attention.core_attention, DotProductAttention)
    for start, end in pairwise(documents):
        tokens, labels, loss_mask = (x[:, start:end].contiguous() for x in batch.values())
        positions = torch.arange(end - start).expand_as(tokens)
        total += (model(tokens, positions, hidden_keys(end - start, window), labels=labels) * loss_mask).sum()
    loss = total / batch["loss_mask"].sum()
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


def ours(tp, cp, extra, **options):
    """One step of Megatron's DDP and schedule over the same samples."""
    config = configure(tp, cp, **options)
    gpt = build(config, parallelize_spec(get_gpt_layer_local_spec()))
    model, rows = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt), 2 - ("cu_seqlens" in extra)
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
    totals = sum(report["lm loss"] for report in reports)
    dist.all_reduce(totals, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    return totals[0] / totals[1], {name: parameter.main_grad for name, parameter in gpt.named_parameters()}


def assert_exact(result, expected):
    (loss, grads), (expected_loss, expected_grads) = result, expected
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0)
    assert grads.keys() == expected_grads.keys()
    whole = torch.cat([grad.flatten() for grad in expected_grads.values()]).norm()
    for name, grad in expected_grads.items():
        assert (grads[name] - grad).norm() <= 1e-5 * grad.norm() + 1e-7 * whole, name


def matches_stock(tp, cp, packed, **options):
    extra = {"cu_seqlens": torch.tensor(DOCUMENTS)} if packed else {}
    assert_exact(ours(tp, cp, extra, **options), stock(tp, DOCUMENTS if packed else (0, TOKENS), **options))


def sinks_and_alternating_windows_match_stock():
    if not HAS_SINKS:
        assert "softmax_offset" not in attention(configure(2, 2)).state_dict()
        return
    matches_stock(2, 2, True, softmax_type="learnable", window_size=(4, 0), window_attn_skip_freq=2)
    matches_stock(1, 2, False, softmax_type="off-by-one", window_size=(4, 0), window_attn_skip_freq=[0, 1])
    saved = attention(configure(2, 2, softmax_type="learnable")).sharded_state_dict()["softmax_offset"]
    assert (saved.global_shape, saved.global_offset) == ((4,), (2 * parallel_state.get_tensor_model_parallel_rank(),))


def a_mask_of_documents_matches_stock():
    """Rotary scores depend only on distance, so a document in the middle of a row gives what it gives alone."""
    document = torch.bucketize(torch.arange(TOKENS), torch.tensor(DOCUMENTS), right=True)
    mask = hidden_keys(TOKENS) | (document[:, None] != document)
    assert_exact(ours(2, 2, {"attention_mask": mask}, cp_comm_type="a2a"), stock(2, DOCUMENTS))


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
    names |= globals() | {"tokens": 64}
    torch.manual_seed(0)
    exec(page.split("```python\n")[1].partition("```")[0], names)
    losses, reduce = names["forward_step"](iter([samples()]), names["model"])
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
        with patch.object(core_attention, "attend", wraps=core_attention.attend) as spy, count_traffic() as traffic:
            assert attention(config, cp_comm_type=comm_type)(x, x, x, None).shape == (6, 2, 32)
        assert (str(spy.call_args.args[3].layout), len(traffic.data), traffic.metadata) == (layout, collectives, [])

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
    torch.testing.assert_close(local, get_batch_on_this_cp_rank(dict(batch)))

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

    holes = torch.zeros(1, 1, 6, 12, dtype=torch.bool)
    config = configure(1, 2)
    holes[..., 4] = parallel_state.get_context_parallel_rank() == 1
    for function, message in [
        (lambda: token_loss(ones, ones, configure(1, 2, calculate_per_token_loss=False)), "calculate_per_token_loss"),
        (lambda: token_loss(ones, ones, configure(1, 2, finalize_model_grads_func=None)), "finalize_model_grads"),
        (lambda: token_loss(ones, ones.T, config), "loss_mask must be"),
        (lambda: parallelize_spec(spec.submodules.mlp), "no core_attention"),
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


def the_recipe_learns_the_same_at_any_context_size():
    histories = []
    for sizes in ("--tensor-parallel 2 --context-parallel 1", "--tensor-parallel 1 --context-parallel 2"):
        parallel_state.destroy_model_parallel()
        histories.append(recipe.train(recipe.parse(f"{sizes} --tokens 50 --steps 4".split()), "cpu"))
    assert histories[0] == pytest.approx(histories[1], rel=1e-4)
    assert histories[1][-1] < 0.9 * histories[1][0]
