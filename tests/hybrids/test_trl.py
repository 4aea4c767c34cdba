"""TRL's stock trainers share a prompt on a hybrid with an indexer, and still equal a plain run."""

import pytest

from tests.families.configs import family_config, with_long_memory
from tests.support.parity import build
from tests.support.processors import tiny_processor
from tests.trainers.conftest import ranks  # noqa: F401
from tests.trainers.test_trl_prefixes import long_prompts
from tests.trainers.trl_runs import compare


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "gain"), [("GRPO", 6), ("DPO", 1.8)])
def test_a_group_runs_a_fraction_of_the_plain_runs_tokens(ranks, tmp_path, kind, gain):  # noqa: F811
    tokenizer = tiny_processor("llama")
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    config = family_config("qwen4_text", vocab_size=len(tokenizer), indexer_n_heads=32, **ids)
    with_long_memory(build(config)).save_pretrained(tmp_path / "policy")
    tokenizer.save_pretrained(tmp_path / "policy")
    sharded, plain = compare(ranks, 1, long_prompts, tmp_path, kind)
    assert sum(result["tokens"] for result in plain) > gain * sum(result["tokens"] for result in sharded) > 0
