import base64
import functools
import io
import itertools
import json
import re
from pathlib import Path

import av
import numpy as np
import torch
import trl
from PIL import Image

from sp_train.data import DataOptions, load_processor, prepare_data
from tests.support.processors import byte_tokenizer, tiny_processor

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SMOLVLM, SMOLVLM2, SMOLLM = (
    f"HuggingFaceTB/{name}-Instruct" for name in ("SmolVLM-256M", "SmolVLM2-256M-Video", "SmolLM2-135M")
)


@functools.cache
def processor(name):
    return load_processor(name) if "/" in name else tiny_processor(name)


def tokenizer(name):
    return getattr(processor(name), "tokenizer", processor(name))


def published(name, special=(), eos="<|im_end|>"):
    """A tokenizer with a published model's template, from the copies that trl ships."""
    template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokens = sorted({*special, *re.findall(r"<\|\w+\|>", template)})
    return byte_tokenizer(tokens, eos=eos, template=template)


def chat(*texts, **extra):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text} for text in texts], **extra}


def text(value):
    return {"type": "text", "text": value}


def write(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def picture(width=40, height=24, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def write_video(path, stamps=range(40), rate=10, codec="mpeg4", rotation=0, **container_options):
    """A frame's grey level is 5 times its time stamp, which counts in 1 / rate seconds."""
    with av.open(str(path), "w", options=container_options) as container:
        options = {"g": "6", "bf": "2", "qmin": "1", "qmax": "1"}  # key frames to seek to, reordering, true greys
        stream = container.add_stream(codec, rate=rate, width=48, height=32, options=options)
        if rotation:
            stream.set_display_rotation(rotation)
        for stamp in stamps:
            frame = av.VideoFrame.from_ndarray(np.full((32, 48, 3), 5 * stamp, dtype=np.uint8), "rgb24")
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def prepare(source, name, seed=0, **options):
    return prepare_data(source, processor(name) if isinstance(name, str) else name, DataOptions(**options), seed=seed)


def batches(source, name, **options):
    data = prepare(source, name, **options)
    return [data.collator([item]) for item in data.dataset]


def encode(folder, row, name, **options):
    (batch,) = batches(write(folder / "one.jsonl", [row]), name, **options)
    return batch


def labelled_spans(batch, tokenizer):
    groups = itertools.groupby(batch["labels"][0].tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(group)) for labelled, group in groups if labelled]


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for key in expected:
        assert torch.equal(torch.as_tensor(batch[key]), torch.as_tensor(expected[key])), key
