"""Labels under every chat template that trl ships, against the generation markers of its training templates."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from sp_train.data import DataOptions
from sp_train.data.check import check_row
from sp_train.data.encode import SampleEncoder
from sp_train.data.records import Place, Row
from tests.data.helpers import TEMPLATES
from tests.support.processors import byte_tokenizer

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
DAILY = ("qwen3", "gptoss", "gemma4", "glm4moe", "mistral_medium_3_5", "llama3_1", "deepseekv3_v5")
TAKE_TYPED_PARTS = ("idefics", "llava_next", "smolvlm")
SPECIAL = r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|</?assistant>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"

# What is learnt although these templates' markers leave it out: the reasoning that a row has, where thinking is off by
# default, and the </think> that opens an earlier answer, as in GLM's markers.
BEYOND_THE_MARKERS = {
    "qwen3_5_nothink": r"<think>\w+</think>",
    "minicpmv4_7": r"<think>\w+</think>",
    "laguna": r"<think>Thought\d</think>",
    "deepseekv4": "</think>",
}

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "K."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": PARAMETERS}}]


def user(number):
    return {"role": "user", "content": f"Question{number}"}


def assistant(number, thinks=False):
    return {"role": "assistant", "content": f"Answer{number}", **(thought(number) if thinks else {})}


def thought(number):
    return dict.fromkeys(("reasoning_content", "thinking"), f"Thought{number}")


def calls(*numbers, **fields):
    functions = {n: {"name": "look_up", "arguments": {"key": f"Argument{n}"}} for n in numbers}
    listed = [{"id": f"abcdefgh{n}", "type": "function", "function": function} for n, function in functions.items()]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def result(number):
    return {"role": "tool", "content": f"Result{number}", "name": "look_up", "tool_call_id": f"abcdefgh{number}"}


CHATS = {
    "plain": [{"role": "system", "content": "System0"}, user(1), assistant(1), user(2), assistant(2)],
    "reasoning": [user(1), assistant(1, thinks=True), user(2), assistant(2, thinks=True)],
    "a call": [user(1), calls(1), result(1), assistant(1), user(2), assistant(2)],
    "calls in turn": [user(1), calls(1, **thought(1)), result(1), calls(2), result(2), assistant(3, thinks=True)],
    "calls at once": [user(1), calls(1, 2), result(1), result(2), assistant(1)],
    "text and a call": [user(1), calls(1, content="Answer0"), result(1), assistant(1)],
    "a final call": [user(1), assistant(1), user(2), calls(1, **thought(1))],
}


class Template:
    def __init__(self, name, source=None):
        self.source = source or (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
        self.typed = name.startswith(TAKE_TYPED_PARTS)
        texts = [self.source, *(self.marked(messages)[0] for messages in CHATS.values())]
        self.special = sorted({token for text in texts for token in re.findall(SPECIAL, text)})
        self.tokenizer = byte_tokenizer(self.special, eos="</s>", bos="<s>", template=self.source, image_token="<img>")
        processor = self.tokenizer
        if self.typed:
            images = transformers.CLIPImageProcessor()
            processor = transformers.LlavaProcessor(images, self.tokenizer, patch_size=4, chat_template=self.source)
        self.encoder = SampleEncoder(processor, DataOptions())

    def marked(self, messages):
        """The text and its generation spans, by transformers alone; nothing if the template refuses the chat."""
        if self.typed:
            messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        try:
            (text,), (spans,) = render_jinja_template(
                [messages], tools_of(messages), None, self.source, return_assistant_tokens_mask=True, **tokens
            )
        except Exception:
            return "", []
        return text, spans

    def ours(self, messages):
        """The verdict, the text, and its labelled spans."""
        row, samples = {"messages": messages, "tools": tools_of(messages)}, []
        source = SimpleNamespace(name="x", folders=())
        verdict = check_row(Row(source, Place(1), lambda: row), self.encoder, watch=samples.append)
        if verdict.fault:
            return verdict, "", []
        pairs = zip(samples[0].input_ids.tolist(), samples[0].labels != -100, strict=True)
        runs = [(on, [id_ for id_, _ in run]) for on, run in itertools.groupby(pairs, key=lambda pair: pair[1])]
        texts = [(on, self.tokenizer.decode(ids)) for on, ids in runs]
        return verdict, "".join(text for _, text in texts), [text for on, text in texts if on]


def tools_of(messages):
    return TOOLS if any("tool_calls" in turn for turn in messages) else None


def words(kinds, text):
    return re.findall(rf"(?:{kinds})\d", str(text))


def squeezed(texts):
    """Markers also cover the line break after a turn, and Phi's the token after the chat. A model writes neither."""
    return "".join("".join(texts).split()).replace("<|end|></s>", "<|end|>")


def check_what_is_labelled(template, messages):
    verdict, text, spans = template.ours(messages)
    if verdict.fault:  # only where the template itself loses or refuses a part of the chat
        written = words("Question|Answer|Argument|Result", template.marked(messages)[0])
        assert set(written) != set(words("Question|Answer|Argument|Result", messages)), verdict.fault
        return
    assert not words("System|Question|Result", spans)
    assert words("Answer|Argument|Thought", spans) == words("Answer|Argument|Thought", text)
    assert words("Argument", spans) == words("Argument", messages)
    assert len(set(words("Thought", text))) == len(words("Thought", text))
    for kind, name in (("Thought", "reasoning"), ("Answer", "text beside tool calls")):
        assert (("dropped", name) in verdict.notes) == (set(words(kind, text)) != set(words(kind, messages)))
    for span in spans:
        assert span.endswith((*template.special, "</s>")) or span == "Answer0"  # Gemma 4 goes on with the next answer


@pytest.mark.parametrize(
    "name", [name if name in DAILY else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_labels_under_a_published_template(name):
    published = Template(name)
    training = Template(f"{name}_training") if (TEMPLATES / f"{name}_training.jinja").exists() else None
    for title, messages in CHATS.items():
        check_what_is_labelled(published, messages)
        if training is None:
            continue
        check_what_is_labelled(training, messages)
        text, ranges = training.marked(messages)
        for template in (published, training):
            _, our_text, spans = template.ours(messages)
            if text and our_text.removeprefix("<s>") == text.removeprefix("<s>"):
                ours, marked = squeezed(spans), squeezed(text[start:end] for start, end in ranges)
                beyond = next((pattern for start, pattern in BEYOND_THE_MARKERS.items() if name.startswith(start)), "")
                assert re.sub(beyond, "", ours) == re.sub(beyond, "", marked), title


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_a_template_that_takes_one_call_a_turn_gets_them_in_turn(name):
    template = Template(name)
    at_once = template.ours([user(1), calls(1, 2), result(2), result(1), assistant(1)])
    assert at_once[1:] == template.ours([user(1), calls(1), result(1), calls(2), result(2), assistant(1)])[1:]
    assert words("Argument|Result", at_once[1]) == ["Argument1", "Result1", "Argument2", "Result2"]


def test_a_final_call_gets_the_token_that_the_template_leaves_out():
    assert Template("glm4moe").ours([user(1), calls(1)])[2][0].endswith("</tool_call><|observation|>")


def test_a_template_that_needs_ids_gets_them():
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content + ' ' + m.tool_call_id }}[/RESULT]{% else %}"
        "{% for c in m.tool_calls %}{{ raise_exception('9 characters') if c.id | length != 9 else '' }}"
        "{{ c.function | tojson + c.id }}{% endfor %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = [user(1), calls(1, 2), result(2), result(1), assistant(1)]
    messages = json.loads(json.dumps(messages).replace("abcdefgh", "call_"))
    _, text, spans = Template("mistral", source).ours(messages)
    assert re.findall(r'(?:Argument|Result)(\d)["} ]+(\w{9})', text) == [
        (number, f"call0000{int(number) - 1}") for number in "1221"
    ]
    assert words("Argument|Result|Answer", spans) == ["Argument1", "Argument2", "Answer1"]


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("qwen2_5_base", {"<|im_end|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),  # and not <|end|>, which also ends its reasoning
        ("glm4moe", {"<|user|>", "<|observation|>", "</s>"}),
        ("llava_next", {"</s>"}),
    ],
)
def test_the_tokens_that_end_an_answer(name, tokens):
    encoder = Template(name).encoder
    assert set(encoder.tokenizer.convert_ids_to_tokens(encoder.end_token_ids())) == tokens
