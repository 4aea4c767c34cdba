"""The options that change the tokenizer or the chat template, and what is saved of them."""

import pytest
import transformers

from sp_train.data import DataError, load_processor
from tests.data.helpers import chat, encode, labelled_spans, prepare, published, write
from tests.support.processors import byte_tokenizer, tiny_processor

BOXES = ["<|box_start|>", "<|box_end|>"]
GROUNDED = chat("Where? <|im_end|>", "<|box_start|>(4,1)<|box_end|>")


def test_the_text_may_use_the_special_tokens_that_are_named(folder):
    qwen = published("qwen2_5", BOXES)
    boxes = qwen.convert_tokens_to_ids(BOXES)
    assert not set(boxes) & set(encode(folder, GROUNDED, qwen)["input_ids"][0].tolist())
    batch = encode(folder, GROUNDED, qwen, allowed_special_tokens=BOXES)
    assert batch["labels"][batch["labels"] != -100].tolist() == qwen.encode("<|box_start|>(4,1)<|box_end|><|im_end|>")
    assert batch["input_ids"][0].tolist().count(qwen.eos_token_id) == 3  # one a turn: the question's is text


@pytest.mark.parametrize(
    ("token", "message"), [("<|image_pad|>", "stands for a model's media"), ("<|im_ned|>", r"Did you mean '<\|im_end")]
)
def test_a_token_that_cannot_be_allowed(folder, token, message):
    with pytest.raises(DataError, match=message):
        encode(folder, GROUNDED, "qwen2_5_vl", allowed_special_tokens=[token])


@pytest.mark.parametrize("family", ["qwen2", "qwen2_5_vl"])
def test_new_tokens_are_added_once_and_saved(folder, family):
    processor = tiny_processor(family)
    tokenizer = getattr(processor, "tokenizer", processor)
    size, path = len(tokenizer), write(folder / "x.jsonl", [GROUNDED])
    for _ in ("training data", "held-out data"):
        data = prepare(path, processor, new_tokens=BOXES)
        assert (data.new_token_ids, len(tokenizer)) == ([size, size + 1], size + 2)
    labels = data.collator([data.dataset[0]])["labels"]
    processor.save_pretrained(folder / "saved")
    served = transformers.AutoTokenizer.from_pretrained(folder / "saved")
    assert labels[labels != -100].tolist() == [size, *served.encode("(4,1)"), size + 1, served.eos_token_id]
    assert served.decode(labels[labels != -100], skip_special_tokens=True) == GROUNDED["messages"][1]["content"]


@pytest.mark.parametrize("family", ["qwen2", "qwen2_5_vl"])
def test_a_template_file_and_its_arguments_are_saved_with_the_processor(folder, family):
    (folder / "own.jinja").write_text(
        "\n{{ persona.name }}{% for m in messages %}<|im_start|>{{ m.role }}:"
        "{{ m.content if m.content is string else m.content[0].text }}<|end|>{% endfor %}"
        "{{ '<|im_start|>assistant:' if add_generation_prompt }}",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    processor, row = tiny_processor(family), chat("a", "b")
    options = {"chat_template_kwargs": {"persona": {"name": "Zoë's"}}, "new_tokens": ["<|end|>"]}
    batch = encode(folder, row, processor, chat_template=str(folder / "own.jinja"), **options)
    processor.save_pretrained(folder / "saved")
    served = load_processor(str(folder / "saved"))
    tokenizer = getattr(served, "tokenizer", served)
    text = "\nZoë's<|im_start|>user:a<|end|><|im_start|>assistant:b<|end|>"
    assert served.apply_chat_template(row["messages"], tokenize=False) == text
    assert batch["input_ids"][0].tolist() == tokenizer.encode(text)
    assert labelled_spans(batch, tokenizer) == ["b<|end|>"]
    own = encode(folder, {**row, "chat_template_kwargs": {"persona": {"name": "Al"}}}, served, **options)
    assert tokenizer.decode(own["input_ids"][0]) == text.replace("Zoë's", "Al")
    assert served.chat_template == processor.chat_template


def test_another_models_template_brings_its_tokens(folder):
    tiny_processor("qwen2").save_pretrained(folder / "instruct")
    base = byte_tokenizer(eos="</s>")
    data = prepare(write(folder / "x.jsonl", [chat("<|im_end|>", "b")]), base, chat_template=str(folder / "instruct"))
    assert set(base.convert_ids_to_tokens(data.new_token_ids)) == {"<|im_start|>", "<|im_end|>"}
    batch = data.collator([data.dataset[0]])
    assert base.eos_token == "<|im_end|>"
    assert batch["labels"][batch["labels"] != -100].tolist() == [*base.encode("b"), base.eos_token_id]
    assert batch["input_ids"][0].tolist().count(base.eos_token_id) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "Did you mean 'enable_thinking'"),
        ({"chat_template": "gone.jinja"}, "gone.jinja cannot be read"),
    ],
)
def test_a_wrong_template_option(folder, options, message):
    with pytest.raises(DataError, match=message):
        encode(folder, chat("a", "b"), published("qwen3"), **options)
