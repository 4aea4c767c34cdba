"""A narrow Qwen3-VL with the real patch size, and real H.264 files for it, all made offline."""

import io
import json

import av
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RATE, CLIP_SECONDS = 30, 4
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def save_model(folder):
    """One layer of width 32 with two heads, and a tower like it. A token is a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", model_input_names=["input_ids", "attention_mask"]
    )
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(folder)

    widths = {"hidden_size": 32, "intermediate_size": 64}
    text = widths | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    text |= {"vocab_size": len(tokenizer), "max_position_embeddings": 2**20}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}
    tower = widths | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": backend.token_to_id(token) for name, token in zip(names, SPECIAL[2:], strict=True)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=tower, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def write_video(path, seconds, size=(1920, 1080), bit_rate="5M"):
    """A grainy pan, with a keyframe every 4 s. Only those 4 s are encoded, and their packets repeated."""
    width, height = size
    frames = RATE * CLIP_SECONDS
    random = np.random.default_rng(0)
    grain = random.integers(0, 16, (2 * height, width, 1), dtype=np.uint8)
    coarse = random.integers(32, 208, (height // 12, (width + 4 * frames) // 12, 3), dtype=np.uint8)
    texture = np.array(Image.fromarray(coarse).resize((width + 4 * frames, height), Image.Resampling.BICUBIC))
    clip, converter = io.BytesIO(), av.video.reformatter.VideoReformatter()
    with av.open(clip, "w", format="mp4") as container:
        stream = container.add_stream(
            "libx264", RATE, {"preset": "veryfast", "b": bit_rate}, width=width, height=height
        )
        stream.thread_type = "FRAME"
        for number in range(frames):
            left, top = 4 * number, random.integers(height)
            picture = av.VideoFrame.from_ndarray(texture[:, left : left + width] + grain[top : top + height], "rgb24")
            container.mux(stream.encode(converter.reformat(picture, format="yuv420p", threads=1)))
        container.mux(stream.encode())

    with av.open(str(path), "w") as container:
        for repeat in range(seconds // CLIP_SECONDS):
            with av.open(io.BytesIO(clip.getvalue())) as source:
                if repeat == 0:
                    stream = container.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        shift = round(repeat * CLIP_SECONDS / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        container.mux(packet)


def write_rows(path, video, rows=1, question="What moves?", **part):
    user = [{"type": "video", "video": video, **part}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": user}, {"role": "assistant", "content": "The camera, to the right."}]
    path.write_text((json.dumps({"messages": messages}) + "\n") * rows)
    return path
