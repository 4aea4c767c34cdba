"""What other tools write into a conversation is honoured as its plain twin is, or refused, or counted."""

import json

import pyarrow.parquet
import pytest

from sp_train.data import DataError
from tests.data.helpers import assert_same, batches, chat, encode, labelled_spans, prepare, published, tokenizer, write

QWEN3 = published("qwen3")
QUESTION = {"role": "user", "content": "When is high tide?"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "The next one.", "parameters": SCHEMA}


def answer(**fields):
    return {"role": "assistant", "content": "At two.", **fields}


def call(port):
    return {"name": "tide", "arguments": {"port": port}}


def result(content):
    return {"role": "tool", "content": content}


def assert_twins(folder, rows, twin, processor=QWEN3):
    *found, expected = batches(write(folder / "x.jsonl", [*rows, twin]), processor)
    assert len(found) == len(rows)
    for batch in found:
        assert_same(batch, expected)
    return labelled_spans(expected, processor)


def test_every_way_to_mask_a_turn(folder):
    masks = [{key: False} for key in ("loss", "train", "training", "trainable")]
    masks += [{"weight": 0.0}, {"loss_scale": 0}, {"loss": "False"}, {"step_loss_mask": 0}, {"weight": 1, "loss": 0}]
    masks += [{"loss_weight": 0.0}]
    *rows, twin = [
        {"messages": [QUESTION, answer(content="At one.", **mask), QUESTION | {"weight": 1}, answer(loss=True)]}
        for mask in [*masks, {"weight": 0}]
    ]
    assert assert_twins(folder, rows, twin, tokenizer("qwen2")) == ["At two.<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_every_way_to_hold_reasoning(folder, name):
    typed = [{"type": "thinking", "thinking": "Tables."}, {"type": "text", "text": "At two."}]
    forms = [{"reasoning": "Tables."}, {"thinking": "Tables."}, {"content": typed}]
    forms += [{"content": "<think>\nTables.\n</think>\n\nAt two."}, {"reasoning_content": "Tables."}]
    *rows, twin = [{"messages": [QUESTION, answer(**form)]} for form in forms]
    rows.append({"query": QUESTION["content"], "response": "At two.", "reasoning": "Tables."})
    (span,) = assert_twins(folder, rows, twin, published(name))
    assert span.count("Tables.") == span.count("At two.") == 1


def test_every_way_to_write_tools(folder):
    calls, results = [call("Bergen"), call("Oslo")], [result("14:05"), result('{"at": 15}')]
    as_text = [{**one, "arguments": json.dumps(one["arguments"])} for one in calls]
    tagged = "".join(f"<tool_call>\n{json.dumps(one)}\n</tool_call>" for one in calls)
    exchanges = [
        [{"from": "function_call", "value": json.dumps(calls)}, *({**r, "role": "observation"} for r in results)],
        [{"role": "function_call", "content": tagged}, results[0], result({"at": 15})],
        [*({"role": "tool_call", "content": json.dumps(one)} for one in calls), *results],
        [answer(content=None, tool_calls=[{"function": one} for one in as_text]), *results],
        [answer(content=[{"type": "tool_call", "value": json.dumps(one)} for one in calls]), *results],
        [answer(content="", tool_calls=json.dumps(calls)), *({**r, "role": "tool_response"} for r in results)],
    ]
    lists = [json.dumps([FUNCTION]), [json.dumps(FUNCTION)], [{"type": "function", **FUNCTION}], FUNCTION, [FUNCTION]]
    lists.append([FUNCTION])
    rows = [
        {"messages": [QUESTION, *turns, answer()], "tools": tools}
        for turns, tools in zip(exchanges, lists, strict=True)
    ]
    wrapped = [{"type": "function", "function": one} for one in calls]
    twin = {
        "messages": [QUESTION, answer(content="", tool_calls=wrapped), *results, answer()],
        "tools": [{"type": "function", "function": FUNCTION}],
    }
    first, _ = assert_twins(folder, rows, twin)
    assert first.count("<tool_call>") == 2
    ids = QWEN3.apply_chat_template(twin["messages"], tools=twin["tools"])["input_ids"]
    assert encode(folder, twin, QWEN3)["input_ids"][0].tolist() == ids

    said = answer(content="Let me see.")
    rows = [
        {"messages": [QUESTION, said, {"role": "tool_call", "content": json.dumps(calls[0])}], "tools": [FUNCTION]},
        {"messages": [QUESTION, {**said, "function_call": as_text[0]}], "functions": [FUNCTION]},
    ]
    assert_twins(folder, rows, {"messages": [QUESTION, {**said, "tool_calls": wrapped[:1]}], "tools": twin["tools"]})


def test_other_names_for_a_question_and_its_answer(folder):
    rows = [
        {"system_prompt": "S", "question": "Q\n\nC", "response": "A"},
        {"system": "S", "instruction": "Q", "context": "C", "response": "A"},
        {"system": "S", "context": "Q", "question": "C", "answer": "A"},
        {"system": "S", "conversation": [{"human": "Q\n\nC", "assistant": "A"}], "label": True},
    ]
    assert_twins(folder, rows, chat("Q\n\nC", "A", system="S"))


@pytest.mark.parametrize("streaming", [False, True])
def test_arrows_nulls_reach_no_prompt_or_label(folder, streaming):
    def row(name, arguments, properties):
        tool = {"name": name, "parameters": {"type": "object", "properties": properties}}
        calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
        return {"messages": [QUESTION, answer(tool_calls=calls)], "tools": [tool]}

    def nested(key):
        return {"type": "object", "properties": {key: {"type": "string"}}}

    rows = [
        row("tide", {"at": {"port": "Bergen"}}, {"at": nested("port")}),
        row("rain", {"at": {"town": "Oslo"}, "day": "today"}, {"at": nested("town"), "day": {"type": "string"}}),
    ]
    expected = batches(write(folder / "x.jsonl", rows), QWEN3)
    table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    pyarrow.parquet.write_table(table, folder / "x.parquet")
    assert "null" in write(folder / "exported.jsonl", table.to_pylist()).read_text()
    for name in ("x.parquet", "exported.jsonl"):
        for batch, same in zip(batches(folder / name, QWEN3, streaming=streaming), expected, strict=True):
            assert_same(batch, same)
    meant = row("tide", {"at": None}, {"at": nested("port")})
    assert '{"at": null}' in labelled_spans(encode(folder, meant, QWEN3), QWEN3)[0]


def test_what_cannot_be_honoured_is_refused_by_name(folder):
    turn_keys = {"weight": 0.5, "loss_scale": 2, "train_detail": [{"begin_offset": 0}], "channel": "analysis"}
    turn_keys |= {"loss_weight": 0.5, "learn": False, "reward": 0.2, "keep": "false", "meta": {"masks": [0, 1]}}
    row_keys = {"label": False, "kto_tag": "false", "weight": 2, "objects": {"bbox": [[0, 0, 1, 1]]}}
    cases = [({"messages": [QUESTION, answer(**{key: value})]}, key) for key, value in turn_keys.items()]
    cases += [(chat("a", "b", **{key: value}), key) for key, value in row_keys.items()]
    cases += [
        ({"messages": [QUESTION | {"train": True}, answer()]}, "train"),
        ({"messages": [QUESTION | {"loss_weight": 1.0}, answer()]}, "loss_weight"),
        ({"messages": [QUESTION, answer(content=[{"type": "text", "text": "a", "learn": 0}])]}, "learn"),
        ({"messages": [QUESTION, answer(content=[{"type": "text", "text": "a", "train": False}])]}, "train"),
        ({"messages": [QUESTION, answer(thinking="a", reasoning="b")]}, "reasoning_content"),
        (chat("a", "b", chat_template_kwargs={"persona": "a pirate"}), "persona"),
        (chat("a", "b", chat_template_kwargs={"chat_template": "{{ 1 }}"}), "chat_template"),
        (chat("a", "b", tools=[FUNCTION]), "tools"),
    ]
    for row, key in cases:
        with pytest.raises(DataError, match=f"row 1: .*`{key}`"):
            prepare(write(folder / "x.jsonl", [row]), "qwen2")


def test_ignored_keys_count_as_absent_in_rows_and_turns(folder):
    row = {"messages": [QUESTION | {"toxic": False}, answer(weight=0.5)], "label": 0}
    found = encode(folder, row, "qwen2", ignore_keys=["toxic", "weight", "label"])
    assert_same(found, encode(folder, {"messages": [QUESTION, answer()]}, "qwen2"))


def test_segments_are_learnt_as_they_are_labelled(folder):
    segments = [{"label": False, "text": "Q: 2+2\n"}, {"label": True, "text": "4"}, {"label": False, "text": "\nBye"}]
    assert labelled_spans(encode(folder, {"segments": segments}, "llama"), tokenizer("llama")) == ["4"]


def test_a_row_passes_arguments_to_the_template(folder):
    gptoss = published("gptoss")
    rows = [chat("a", "b", reasoning_effort="high"), chat("a", "b", chat_template_kwargs='{"reasoning_effort":"high"}')]
    assert_twins(folder, rows, chat("a", "b", chat_template_kwargs={"reasoning_effort": "high"}), gptoss)
    assert "Reasoning: high" in gptoss.decode(encode(folder, rows[0], gptoss)["input_ids"][0])
    switched = encode(folder, chat("a", "b", chat_template_kwargs={"enable_thinking": False}), QWEN3)
    assert labelled_spans(switched, QWEN3) == ["b<|im_end|>"]  # the empty think block is now part of the prompt


def test_what_does_not_reach_the_model_is_counted(folder, caplog):
    rows = [
        {"id": 1, "messages": [QUESTION | {"lang": "en"}, answer(reasoning="Hm."), QUESTION, answer()]},
        chat("a", "<think>Hm.</think>b", "<|im_start|>", "c", id=2, reasoning_effort="low"),
        chat("a", "<think>Hm.</think>b", id=3),
    ]
    assert prepare(write(folder / "x.jsonl", rows), QWEN3).summary.notes == {
        "ignored": {"`id`": 3, "`lang` of a turn": 1},
        "dropped": {"reasoning": 2},
        "spelt": {"<|im_start|>": 1},
        "unused": {"`reasoning_effort`": 1},
    }
    assert "leaves out reasoning in 2 row(s). --branch-turns" in caplog.text
    assert "<|im_start|> in 1 row(s). To have them read as tokens, name them in --allowed-special-tokens" in caplog.text
