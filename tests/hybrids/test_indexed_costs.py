"""What a layer of indexed attention launches, repeats and takes, by count."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from sp_train.kernels.indexed import scoring, tiled
from sp_train.layout.cost import ACCELERATOR
from sp_train.planning.indexer import IndexerShape, indexed_cost, shaped
from tests.hybrids.models import hybrid_pair
from tests.support.parity import text_batch


def runs_in_a_step(keep_attention):
    model, _ = hybrid_pair("qwen4_text", keep_attention=keep_attention)
    model.activation_checkpointing_enable()
    with (
        mock.patch.object(scoring, "plain_scores", wraps=scoring.plain_scores) as scores,
        mock.patch.object(tiled.Gathering, "forward", autospec=True, side_effect=tiled.Gathering.forward) as attention,
    ):
        model(**text_batch([30])).loss.backward()
    return scores.call_count, attention.call_count


@pytest.mark.parametrize(("keep_attention", "runs"), [(True, 2), (False, 4)])
def test_keep_attention_spares_the_indexer_and_the_attention_of_two_layers(ranks, keep_attention, runs):
    assert ranks(2, runs_in_a_step, keep_attention) == [(runs, runs)] * 2


def test_without_triton_the_plan_is_several_times_slower():
    q, kv = shaped(2**14, 16, 256, dtype=torch.bfloat16), shaped(2**17, 2, 512, dtype=torch.bfloat16)
    fused, plain = (
        indexed_cost(IndexerShape(2048, 4, 16, 256), q, kv, 0, ACCELERATOR, 2e11, on) for on in (True, False)
    )
    assert plain.forward_seconds > 3 * fused.forward_seconds and plain.backward_seconds > 3 * fused.backward_seconds


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "launches", "share"), [(2**17, 200, 1.0), (2**20, 600, 0.2)])
@pytest.mark.every_case
def test_qwen4s_layer_on_a_rank_of_8_against_dense_attention(tokens, launches, share, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from bench.indexed import count_attention

    indexed, dense = (count_attention(kind, tokens) for kind in ("indexed", "dense"))
    assert indexed.launches <= launches and not indexed.waits and indexed.seconds <= share * dense.seconds

    q, kv = shaped(tokens // 8, 16, 256, dtype=torch.bfloat16), shaped(tokens, 2, 512, dtype=torch.bfloat16)
    planned = indexed_cost(IndexerShape(2048, 4, 16, 256), q, kv, 0, ACCELERATOR, bandwidth=float("inf"))
    without_projections = indexed.seconds - dense.matmul_seconds
    assert planned.forward_seconds + planned.backward_seconds == pytest.approx(without_projections, rel=0.1)
