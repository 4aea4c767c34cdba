"""What each rank keeps, and what it sends."""

from unittest import mock

import torch
import torch.distributed as dist

from sp_train.models.generation.key_map import ROW
from tests.generation.checks import eval_pair, prompt
from tests.generation.test_greedy import LATENT, WINDOWED
from tests.support.parity import assert_exact, gradients, model_pair, text_batch, text_config
from tests.support.traffic import count_traffic


def generated(model, batch, new, **options):
    return model.generate(**batch, max_new_tokens=new, min_new_tokens=new, return_dict_in_generate=True, **options)


def plain_bytes(cache):
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def shares(attention):
    config = text_config("qwen2", **WINDOWED | {"sliding_window": 41})
    model, plain = eval_pair(config, attention, prefill_chunk=64, decode_by_rows=False)
    cache, whole = (generated(m, prompt([256]), 9).cache for m in (model, plain))
    full, sliding = (cache.layers[index].index.kept[dist.get_rank()] % ROW for index in range(2))
    assert [len(full), len(sliding)] == [layer.keys.shape[2] for layer in cache.layers] == [264 // 4, 40 // 4]
    assert cache.nbytes <= 1.04 * plain_bytes(whole) / 4
    for layer, columns, first in zip(range(2), (full, sliding), (0, 264 - 40), strict=True):
        torch.testing.assert_close(cache.layers[layer].keys, whole.layers[layer].keys[:, :, columns - first])
    return full.tolist()


def test_each_rank_keeps_its_share_and_new_tokens_go_round(ranks):
    held = ranks(4, shares, "sp_ring")
    assert held[0][:16] == [*range(8), *range(56, 64)]  # the first chunk's head and tail
    assert [columns[-2:] for columns in held] == [[256 + rank, 260 + rank] for rank in range(4)]


def latents():
    model, plain = eval_pair(text_config("deepseek_v3", **LATENT), "sp_ulysses", decode_by_rows=False)
    cache, whole = (generated(m, prompt([64]), 3).cache for m in (model, plain))
    assert cache.nbytes <= 0.55 * plain_bytes(whole)


def test_latent_attention_caches_its_latents(ranks):
    ranks(2, latents)


def traffic_of_a_step(model, **options):
    """The calls with data in a third decoding step, and the number of those without."""
    counts = []
    for new in (2, 3):
        with count_traffic() as traffic:
            generated(model, prompt([9, 30]), new, **options)
        counts.append(traffic)
    step = counts[1].data[len(counts[0].data) :]
    return [(call.dtype, call.received) for call in step], len(counts[1].metadata) - len(counts[0].metadata)


def collectives():
    config = text_config(num_hidden_layers=3)
    model, _ = eval_pair(config, "sp_allgather", head_degree=2)
    logits = 3 * config.vocab_size * 4  # from the other ranks, each padded to one row, in fp32
    assert traffic_of_a_step(model) == ([], 1)  # the tokens
    assert traffic_of_a_step(model, output_logits=True) == ([(torch.float32, logits)], 1)

    # Only one rank is short of memory.
    with mock.patch("sp_train.models.generation.rows.HOST_BYTES", 2**30 if dist.get_rank() else 1000):
        each = 3 * 2 * config.num_attention_heads * (config.head_dim + 1) * 4  # ranks, rows, heads, out and lse, fp32
        assert traffic_of_a_step(model) == ([(torch.float32, each)] * config.num_hidden_layers, 1)


def test_a_step_makes_at_most_two_collectives_where_the_cache_fits_and_else_one_in_each_layer(ranks):
    ranks(4, collectives)


def bounded(model_type):
    model, _ = eval_pair(text_config(model_type, num_key_value_heads=6), "sp_ring", prefill_chunk=16)
    layer, seen = (model.model.layers if model_type == "llama" else model.transformer.h)[0], []
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    with mock.patch(
        "sp_train.batch.partition.Partition.gather", side_effect=AssertionError("the prompt's states were gathered")
    ):
        generated(model, prompt([64]), 1)
    assert seen == [8] * 4


def test_a_layer_sees_only_its_share_of_a_chunk_and_the_prompts_states_are_not_gathered(ranks):
    ranks(2, bounded, "llama")
    ranks(2, bounded, "gpt2")


def last_logits(model_type):
    model, plain = (m.eval() for m in model_pair(text_config(model_type, num_key_value_heads=6), "sp_ring"))
    batch = text_batch([17, 2, 9], side="left")
    del batch["labels"]
    for keep in (1, 3, 40):
        with mock.patch(
            "sp_train.batch.partition.Partition.gather", side_effect=AssertionError("all states were gathered")
        ):
            got = model(**batch, logits_to_keep=keep).logits
        wanted, real = plain(**batch, logits_to_keep=keep).logits, batch["attention_mask"][:, -keep:].bool()
        torch.testing.assert_close(got[real], wanted[real])
        for logits in (got, wanted):
            logits[real].square().mean().backward()
        assert_exact(gradients(model, averaged=True), gradients(plain))
        model.zero_grad()
        plain.zero_grad()


def test_logits_to_keep_gathers_only_those_rows(ranks):
    ranks(2, last_logits, "llama")
    ranks(2, last_logits, "gpt2")
