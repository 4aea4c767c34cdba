"""Whatever the table of model types calls exact goes through `sp-train finetune`: it is counted, loaded and saved."""

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models

from scripts.model_configs import default_config
from scripts.model_judge import model_class
from scripts.model_table import EXACT
from sp_train.finetune.parts import freeze_batch_statistics
from sp_train.models.sharding import accepts
from sp_train.verify.step import shrink
from tests.data.helpers import write
from tests.finetune.jobs import succeed
from tests.finetune.lesson import SGD, logged
from tests.media.test_model_table import TABLE
from tests.media.tiers import in_turn

TYPES = {name for name, entry in TABLE.items() if entry.verdict.startswith(EXACT)}
TYPES -= {"evolla"}  # no Auto class loads it
TYPES -= {"shieldgemma2"}  # differs after it is saved and loaded, for a cause that is not known
TYPES -= {"paligemma"}  # needs to be told where its prefix ends
UNUSUAL = [
    "lara_mini",  # is stored with one matrix for queries, keys and values
    "deepseek_ocr2",  # names its tower's sizes in its own way
    "mistral_large4",  # has latent keys, and no latent queries
    "ctrl",  # has no activation checkpointing
    "falcon",  # adds to its MLP's result in place
    "gemma4_unified",  # makes token types if it is given none
    "bailing_hybrid",  # hands its rotary tables to its mixers
    "emu3",  # works out initial values from the shapes of weights that are loaded
]
LETTERS = {letter: 10 + index for index, letter in enumerate([*"abcdefgh", "<eos>"])}


@pytest.mark.parametrize("model_type", in_turn(UNUSUAL, 3, also=TYPES))
def test_a_step_on_text_under_zero3(ranks, tmp_path, model_type):
    kind = model_class(model_type)
    shrink(kind, default_config(model_type), 64).model.save_pretrained(folder := tmp_path / "model")
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(LETTERS, [])), eos_token="<eos>", processor_class="TokenizersBackend"
    )
    tokenizer.save_pretrained(folder)
    texts = ["abcd", "hgfedcbaabcd"]
    data, output = write(tmp_path / "rows.jsonl", [{"text": text} for text in texts]), tmp_path / "out"
    flags = ["--deepspeed", "zero3", "--size", 2, "--gradient-accumulation-steps", 2, "--bf16", "false", *SGD]
    succeed(2, "--model", folder, "--data", data, "--output", output, *flags)

    freeze_batch_statistics(plain := kind.from_pretrained(folder).train())
    rows = [torch.tensor([[LETTERS[letter] for letter in (*text, "<eos>")]]) for text in texts]
    names = ["mm_token_type_ids"] if accepts(plain, "mm_token_type_ids") else []  # which Molmo insists on
    batches = [{"input_ids": row, "labels": row} | dict.fromkeys(names, row * 0) for row in rows]
    losses = [plain(**batch, use_cache=False).loss * (batch["labels"].numel() - 1) for batch in batches]
    (loss := sum(losses) / sum(map(len, texts))).backward()
    norm = torch.stack([weight.grad.norm() for weight in plain.parameters() if weight.grad is not None]).norm()
    assert logged(output) == [pytest.approx(loss.item(), rel=1e-5)]
    assert logged(output, "grad_norm") == [pytest.approx(float(norm), rel=1e-4)]
    assert not kind.from_pretrained(output, output_loading_info=True)[1]["missing_keys"]
