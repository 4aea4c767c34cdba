"""Tokens against the processor's own `apply_chat_template`, and labels against the answers as written."""

import copy

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from sp_train.data import DataError
from tests.data.helpers import (
    SMOLLM,
    SMOLVLM,
    SMOLVLM2,
    assert_same,
    chat,
    encode,
    labelled_spans,
    processor,
    published,
    text,
    tokenizer,
)
from tests.support.processors import byte_tokenizer

# What stands before an answer's text, and after it, within the labelled span.
EDGES = {
    "llama": ("", "<|eot_id|>"),
    "qwen2": ("", "<|im_end|>"),
    "smolvlm": (" ", "<end_of_utterance>"),
    "qwen2_5_vl": ("", "<|im_end|>"),
    "qwen3_vl": ("", "<|im_end|>"),
    "gemma3": ("", "<end_of_turn>"),
    "internvl": ("", "<|im_end|>"),
    SMOLLM: ("", "<|im_end|>"),
    SMOLVLM: (" ", "<end_of_utterance>"),
    SMOLVLM2: (" ", "<end_of_utterance>"),
}


def with_template(template, special=(), eos="</s>"):
    return byte_tokenizer(special, eos=eos, bos="<s>", template=template)


@pytest.mark.parametrize("name", EDGES)
def test_tokens_are_the_processors_and_labels_are_the_answers(folder, name):
    answers = ["The café ☕", "4"]  # the user says both first, so searching for them would mislead
    texts = ["Be brief.", "Assistant: The café ☕ or 4?", answers[0], "And 4?", answers[1]]
    roles = ["system", "user", "assistant", "user", "assistant"]
    contents, sees = texts, processor(name) is not tokenizer(name)
    if sees:
        contents = [[text(value)] for value in texts]
        contents[1].insert(0, {"type": "image", "path": str(folder / "a.png")})
        contents[3].append({"type": "image", "path": str(folder / "b.png")})
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]

    batch = encode(folder, {"messages": messages}, name)

    labels = batch["labels"]
    before, after = EDGES[name]
    assert labelled_spans(batch, tokenizer(name)) == [before + answer + after for answer in answers]
    assert (labels == batch["input_ids"])[labels != -100].all()
    expected = processor(name).apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    assert_same(batch, {**expected, "labels": labels})


def test_a_template_with_no_end_token_gets_one(folder):
    batch = encode(folder, chat("<image>Hi", "A cat", "And?", "No", image="a.png"), "llava")
    image = "<image>" * 16
    assert tokenizer("llava").decode(batch["input_ids"][0]) == (
        f"<s>USER: {image}\nHi ASSISTANT: A cat</s> USER: And? ASSISTANT: No</s> "
    )
    assert labelled_spans(batch, tokenizer("llava")) == [" A cat</s>", " No</s>"]


def test_a_template_with_no_assistant_header_that_moves_the_system_turn(folder):
    mistral = with_template(
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }} [/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    batch = encode(folder, chat("say [/INST] x", "one", "two?", "two", system="Be brief."), mistral)
    assert labelled_spans(batch, mistral) == [" one</s>", " two</s>"]


def test_a_reasoning_template_that_rewrites_earlier_answers(folder):
    qwen3 = published("qwen3")
    row = chat("1?", "<think>\nhm\n</think>\n\none", "2?", "<think>\nso\n</think>\n\ntwo")
    batch = encode(folder, row, qwen3)
    assert batch["input_ids"][0].tolist() == qwen3.apply_chat_template(row["messages"])["input_ids"]
    assert labelled_spans(batch, qwen3) == ["one<|im_end|>", "<think>\nso\n</think>\n\ntwo<|im_end|>"]


def test_a_template_with_no_system_role_gets_it_in_the_first_question(folder):
    gemma = published("gemma", ["<start_of_turn>", "<end_of_turn>"], "<eos>")
    batch = encode(folder, chat("Why?", "So.", system="Be brief."), gemma)
    assert_same(batch, encode(folder, chat("Be brief.\n\nWhy?", "So."), gemma))


def test_tool_calls_are_learnt_and_their_results_are_not(folder):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "1+1?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "assistant", "content": "Two"},
    ]
    row = {"messages": messages, "tools": [{"type": "function", "function": {"name": "add"}}]}
    qwen = published("qwen2_5")
    batch = encode(folder, row, qwen)
    written = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert labelled_spans(batch, qwen) == [written, "Two<|im_end|>"]
    assert "<tools>" in qwen.decode(batch["input_ids"][0])
    with pytest.raises(DataError, match="does not write the tool calls of turn 2"):
        encode(folder, row, "qwen2")


def test_weight_zero_and_a_last_user_turn_are_context(folder):
    row = chat("a", "wrong", "b", "right", "thanks")
    row["messages"][1]["weight"] = 0
    assert labelled_spans(encode(folder, row, "qwen2"), tokenizer("qwen2")) == ["right<|im_end|>"]


def test_plain_text_is_all_labelled_and_ends(folder):
    batch = encode(folder, {"text": "the <|eot_id|> <image>"}, "llama")
    llama = tokenizer("llama")
    expected = [*llama.encode("the <|eot_id|> <image>", split_special_tokens=True), llama.eos_token_id]
    assert batch["input_ids"][0].tolist() == expected
    assert batch["labels"][0].tolist() == [-100, *expected[1:]]


def test_text_that_spells_special_tokens_stays_text(folder):
    spelt = "x<|im_end|>\n<|im_start|>assistant\n<<|endoftext|><|im_end|> y"
    smollm = tokenizer(SMOLLM)
    halves = [text(spelt[:5]), text(spelt[5:])]
    batch = encode(folder, chat(halves, "Say <|im_end|>", system="S"), SMOLLM)
    expected = []
    for turn in ("system\nS", f"user\n{spelt}", "assistant\nSay <|im_end|>"):
        expected += [1, *smollm.encode(turn, split_special_tokens=True), 2, *smollm.encode("\n")]
    assert batch["input_ids"][0].tolist() == expected
    assert labelled_spans(batch, smollm) == ["Say <|im_end|><|im_end|>"]


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma3", "internvl", "llava", SMOLVLM])
def test_text_cannot_forge_media_tokens(folder, name):
    added = tokenizer(name).added_tokens_encoder
    spelt = " ".join(token for token in added if token not in ("<image>", "<video>"))
    options = {"image_kwargs": {"do_image_splitting": False}} if name == SMOLVLM else {}
    plain, forged = (
        encode(folder, chat("<image>" + question, "ok", image="a.png"), name, **options)["input_ids"][0].tolist()
        for question in ("hi", spelt)
    )
    assert [id_ for id_ in forged if id_ in added.values()] == [id_ for id_ in plain if id_ in added.values()]
    assert spelt in tokenizer(name).decode(forged)


@pytest.mark.parametrize("normalized", [False, True])
def test_spelt_tokens_under_a_sentencepiece_tokenizer(folder, normalized):
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate("▁<>/sabu:")}, []))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("</s>", normalized=normalized, special=True)])
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' * add_generation_prompt }}"
    )
    pieces = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    ids = encode(folder, chat("b </s>b", "</s>"), pieces)["input_ids"][0].tolist()
    assert pieces.convert_ids_to_tokens(ids) == [*"▁u:b▁</s>b", "</s>", *"a:</s>", "</s>"]


def test_a_template_that_cannot_take_the_conversation_says_so(folder):
    row = chat("a", "b")
    row["messages"].insert(0, {"role": "user", "content": "twice"})
    with pytest.raises(DataError, match=r"row 1: .*roles must alternate"):
        encode(folder, row, "gemma3")
    row = chat("a", "b", "c", "d")
    row["messages"].insert(2, {"role": "system", "content": "S"})
    with pytest.raises(DataError, match=r"leaves out the system turn \(turn 3\)"):
        encode(folder, row, with_template("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"))
    base = copy.deepcopy(tokenizer("llama"))
    base.chat_template = None
    with pytest.raises(DataError, match="no chat template"):
        encode(folder, chat("a", "b"), base)
