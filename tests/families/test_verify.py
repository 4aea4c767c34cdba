"""`sp-train verify`."""

import argparse
import contextlib
import io
import json
import re
import subprocess
import sys
from unittest import mock

import pytest
from PIL import Image
from transformers import AutoConfig

from sp_train.cli import main, verify
from sp_train.errors import SequenceParallelError
from tests.media.tiers import daily
from tests.support.parity import text_config
from tests.support.processors import save_tiny_model


def on_a_rank(*words):
    parser = argparse.ArgumentParser()
    verify.add_arguments(parser)
    with contextlib.redirect_stdout(io.StringIO()) as printed, mock.patch.dict("sp_train.models.adapters._registered"):
        return verify.verify(parser.parse_args(map(str, words))), printed.getvalue()


def test_the_command_starts_its_own_ranks_and_needs_only_a_config(tmp_path):
    AutoConfig.for_model("gemma2").save_pretrained(tmp_path)  # 2.6 billion parameters
    words = [sys.executable, "-m", "sp_train", "verify", tmp_path, "--size", "3"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "on 3 " in done.stdout
    assert done.stdout.count("  exact  ") == 12


def test_a_wrong_adapter_is_a_mismatch(ranks, tmp_path):
    text_config("lfm2", layer_types=["conv", "full_attention"]).save_pretrained(tmp_path)
    (adapters := tmp_path / "adapters.py").write_text(
        "import sp_train\n"
        "sp_train.register_adapter('lfm2', sp_train.Adapter(mixers={'Lfm2ShortConv': lambda module: module."
        "register_forward_pre_hook(lambda _, a, k: (a, k | {'attention_mask': None}), with_kwargs=True)}))"
    )
    status, printed = ranks(2, on_a_rank, tmp_path, "--strategy", "ring", "--adapters", adapters)[0]
    assert status == 1
    assert printed.count("MISMATCH") == 4


@pytest.mark.parametrize("weights", [["--weights"], []], ids=["real weights", "shrunken"])
def test_on_a_file_with_an_image(ranks, tmp_path, weights):
    save_tiny_model("qwen2_5_vl", tmp_path / "model")
    Image.effect_noise((64, 48), 50).convert("RGB").save(tmp_path / "noise.png")
    questions = [[{"type": "text", "text": "Hello?"}], [{"type": "image", "image": "noise.png"}]]
    answer = {"role": "assistant", "content": "Just noise."}
    rows = [json.dumps({"messages": [{"role": "user", "content": question}, answer]}) for question in questions]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    status, printed = ranks(2, on_a_rank, tmp_path / "model", "--strategy", "sp_ulysses", "--data", data, *weights)[0]
    assert status == 0, printed
    assert printed.count("  exact  ") == 3
    assert re.search(r"Accepted, but not tried here: .*pixel_values_videos", printed)


def test_a_recipe_gives_its_model_and_says_that_its_data_is_elsewhere(ranks, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    (recipe := tmp_path / "job.yaml").write_text(f"model: {tmp_path / 'model'}\ndata: {{train: elsewhere.jsonl}}\n")
    status, printed = ranks(2, on_a_rank, recipe, "--strategy", "ring")[0]
    assert status == 0 and "since the recipe's data cannot be used" in printed and "All 4 agree" in printed


def cannot_read(folder):
    with pytest.raises(SequenceParallelError, match="Cannot read the model") as caught:
        on_a_rank(folder)
    return str(caught.value)


@pytest.mark.parametrize("model_type", daily(["no_such_type", "qwen2_5_omni_token2wav"], "no_such_type"))
def test_a_model_that_cannot_be_loaded_gets_one_line(ranks, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (message,) = ranks(1, cannot_read, tmp_path)
    assert len(message) < 500 and "\n" not in message


def test_a_size_of_zero_is_refused(capsys):
    assert main(["verify", "anything", "--size", "0"]) == 1
    assert "--size 0" in capsys.readouterr().err
