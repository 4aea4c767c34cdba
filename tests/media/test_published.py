"""The published SmolVLM2 on a video file, with its own processor.

In fp64, because on these weights fp32's rounding alone is past the bound of exact: the plain model's eager and sdpa
attention give gradients that differ by more. That is slow, so tower and decoder keep only their first layers.
"""

import gc
from pathlib import Path
from unittest import mock

import av
import pytest
import skimage.data
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.video_utils import load_video

import sp_train
from tests.support.parity import assert_exact

NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CLIP = Path(skimage.data.__file__).with_name("no_time_for_that_tiny.gif")  # filmed footage, shipped with scikit-image


def as_mp4(path):
    with av.open(CLIP) as source, av.open(path, "w") as target:
        stream = target.add_stream("mpeg4", rate=12, width=112, height=200)
        for frame in source.decode(video=0):
            target.mux(stream.encode(av.VideoFrame.from_image(frame.to_image())))
        target.mux(stream.encode())
    return str(path)


def video_batch(path):
    processor = AutoProcessor.from_pretrained(NAME)
    frames, metadata = load_video(path, num_frames=2, backend="pyav")
    messages = [
        {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Someone speaks to the camera."}]},
    ]
    text = processor.apply_chat_template(messages, tokenize=False)
    batch = processor(text=text, videos=[[frames]], video_metadata=[[metadata]], do_sample_frames=False)
    batch = dict(batch.convert_to_tensors("pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == processor.image_token_id, -100)}


def norm_in_fp64(norm, states):
    """Llama's own computes in fp32, whatever it is given."""
    return torch.nn.functional.rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def step(attention, batch):
    config = AutoConfig.from_pretrained(NAME)
    config.vision_config.num_hidden_layers, config.text_config.num_hidden_layers = 2, 6
    options = {"config": config, "attn_implementation": attention, "dtype": torch.float64}
    model = AutoModelForImageTextToText.from_pretrained(NAME, **options)
    model = sp_train.parallelize(model) if attention.startswith("sp_") else model
    model.activation_checkpointing_enable()
    outputs = model.train()(**batch)
    loss = outputs.loss
    if outputs.logits is not None:  # the plain model's loss is in fp32, whose sum over the vocabulary is past the bound
        loss = torch.nn.functional.cross_entropy(outputs.logits[0, :-1], batch["labels"][0, 1:])
    loss.backward()
    return loss.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


@mock.patch.object(LlamaRMSNorm, "forward", norm_in_fp64)
def published(path):
    sp_train.enable()
    batch = video_batch(path)
    assert batch["pixel_values"].shape == (1, 2, 3, 512, 512)
    loss, gradients = step("sp_auto", batch)
    gc.collect()  # reference cycles keep the model
    for gradient in gradients.values():
        dist.reduce(gradient.div_(2), 0)
    if dist.get_rank() == 0:
        plain_loss, plain_gradients = step("sdpa", batch)
        torch.testing.assert_close(loss.double(), plain_loss, rtol=1e-5, atol=0)
        assert_exact(gradients, plain_gradients)


@pytest.mark.slow
def test_smolvlm2_on_a_video_file(ranks, tmp_path):
    ranks(2, published, as_mp4(tmp_path / "clip.mp4"))
