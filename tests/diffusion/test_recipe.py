"""The Wan recipe and the examples of docs/diffusion.md, on a tiny pipeline and real video files."""

import json
import string
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import sp_train
from tests.support.parity import assert_exact
from tests.support.training import fresh_engines
from tests.support.videos import number_of, write_video
from tests.test_docs import examples

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ADAPTER = "pytorch_lora_weights.safetensors"
VIDEO = {"prompt": "a cat", "height": 16, "width": 48, "num_frames": 17, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan data")
    write_video(folder / "long.mp4", range(40), rate=20)
    write_video(folder / "upright.mp4", range(7), rate=10, size=(32, 48))
    rows = ["video,prompt,video_start", 'long.mp4,"a cat, asleep",', "upright.mp4,café,", "long.mp4,a dog,1.5"]
    (folder / "videos.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    ranks(2, save_pipeline, folder / "model")
    return folder


def save_pipeline(folder):
    import diffusers
    import transformers

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    text = transformers.UMT5Config(vocab_size=len(pieces), d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    sizes = {"num_attention_heads": 3, "attention_head_dim": 12, "text_dim": 16, "ffn_dim": 32, "num_layers": 2}
    pipeline = diffusers.WanPipeline(
        transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        transformers.UMT5EncoderModel(text),
        diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.WanTransformer3DModel(**sizes),
    )
    if dist.get_rank() == 0:
        pipeline.save_pretrained(folder)


def flags(folder, output, *more):
    paths = {"model": "model", "data": "videos.csv", "output": output, "cache": "latents"}
    sizes = ["--height=16", "--width=48", "--frames=9", "--fps=10", "--lora-rank=2", "--learning-rate=0.05"]
    return [*(f"--{flag}={folder / path}" for flag, path in paths.items()), *sizes, *more]


def train(folder, output, *more):
    from recipes import wan_lora

    fresh_engines()
    sp_train.register_adapter("WanTransformer3DModel", sp_train.Adapter())
    with mock.patch.object(wan_lora, "TEXT_TOKENS", 8):  # 500 equal keys of padding would magnify rounding
        wan_lora.main(flags(folder, output, *more))
    return load_file(folder / output / ADAPTER)


def check_training(folder):
    """With SGD, since Adam magnifies rounding in gradients that are nearly zero."""
    from diffusers import WanPipeline

    from recipes import wan_lora

    with mock.patch.object(torch.optim, "AdamW", torch.optim.SGD):
        adapter = train(folder, "fp32", "--steps=2", f"--deepspeed={folder / 'fp32.json'}")
    args = wan_lora.parse_arguments(flags(folder, "fp32"))
    files, plain = wan_lora.cache_latents(args), wan_lora.load_transformer(args, torch.float32)
    optimizer = torch.optim.SGD(plain.parameters(), lr=args.learning_rate)
    for numbers in (0, 1), (2, 3):
        for number in numbers:
            (wan_lora.flow_matching_loss(plain, files, number, args, (0, 1), torch.float32) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    wanted = {
        f"transformer.{name.replace('.default', '')}": p for name, p in plain.named_parameters() if p.requires_grad
    }
    assert_exact(*({name: x for name, x in weights.items() if "lora_B" in name} for weights in (adapter, wanted)))

    clips = [wan_lora.read_clip(row) for row in wan_lora.read_rows(args)]
    pixels = [(wan_lora.read_pixels(clip, args, 4) + 1) * 127.5 for clip in clips]
    assert [x.shape[1:] for x in pixels] == [(9, 16, 48), (5, 48, 16), (5, 16, 48)]
    args.height = 32
    shown = ((wan_lora.read_pixels(clips[2], args, 4) + 1) * 127.5).permute(1, 2, 3, 0).round().byte().numpy()
    assert [number_of(frame) for frame in shown] == [30, 32, 34, 36, 38]

    def video(pipeline):
        return pipeline(**VIDEO, generator=torch.Generator().manual_seed(0), output_type="latent").frames

    pipeline = WanPipeline.from_pretrained(folder / "model")
    before = video(pipeline)
    pipeline.load_lora_weights(folder / "fp32")
    served = video(pipeline)
    assert (served - before).norm() > 1e-4 * before.norm()
    sp_train.parallelize(pipeline.transformer)
    torch.testing.assert_close(video(pipeline), served)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(sp_train.BatchMismatchError, match=r"differ in hidden_states.*generator="):
        pipeline(**VIDEO)
    pipeline.transformer = plain
    torch.testing.assert_close(video(pipeline), served)


def test_the_recipe_trains_as_one_process_does_and_the_stock_pipeline_serves_it(ranks, folder):
    config = json.loads((ROOT / "recipes/wan-lora.json").read_text())
    config |= {"bf16": {"enabled": False}, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    (folder / "fp32.json").write_text(json.dumps(config | {"zero_allow_untested_optimizer": True}))
    ranks(2, check_training, folder)


def check_resuming(folder):
    from recipes import wan_lora

    ascend = f"--deepspeed={ROOT / 'recipes/ascend-wan-lora.json'}"
    straight = train(folder, "straight", "--steps=3", "--save-every=2")
    with mock.patch.object(wan_lora.Encoder, "encode", side_effect=AssertionError("the latents are cached")):
        first = train(folder, "resumed", "--steps=1", ascend)
        (folder / "long.mp4").touch()
        resumed = train(folder, "resumed", "--steps=3", ascend)
    assert not any(torch.equal(first[name], straight[name]) for name in straight)
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    assert sorted(path.name for path in (folder / "straight/checkpoint").glob("step-*")) == ["step-3"]
    with mock.patch.object(torch, "lerp", lambda x, *_: x * torch.nan):
        with pytest.raises(sp_train.SequenceParallelError, match="loss of step 4 is nan"):
            train(folder, "resumed", "--steps=4")
        torch.testing.assert_close(load_file(folder / "resumed" / ADAPTER), straight, rtol=0, atol=0)
    with pytest.raises(sp_train.SequenceParallelError, match="other --shift"):
        train(folder, "resumed", "--steps=4", "--shift=5")
    for data, message in ("nameless.jsonl", 'row 1: it needs a "video"'), ("broken.jsonl", "row 2: .*videos.csv"):
        with pytest.raises(sp_train.SequenceParallelError, match=message):
            train(folder, "bad", f"--data={folder / data}")


def test_the_recipe_resumes_in_bf16_and_names_bad_rows(ranks, folder):
    (folder / "nameless.jsonl").write_text('{"video": "long.mp4"}')
    (folder / "broken.jsonl").write_text('{"video": "long.mp4", "caption": ""}\n{"video": "videos.csv", "caption": ""}')
    ranks(2, check_resuming, folder)


def check_experts(tmp_path):
    from recipes import wan_lora

    files, steps = [tmp_path / "latents"], []

    def model(noisy, timestep, text, return_dict):
        steps.append(timestep.item())
        return (noisy,)

    for part in ("transformer", "transformer_2"):
        args = wan_lora.parse_arguments(flags(tmp_path, "out", f"--part={part}"))
        for number in range(100):
            wan_lora.flow_matching_loss(model, files, number, args, wan_lora.noise_range(args), torch.float32)
    assert 875 <= min(steps[:100]) < 885 and 850 < max(steps[100:]) < 875


def test_each_of_two_experts_gets_its_own_range_of_noise(ranks, tmp_path):
    save_file({"video": torch.zeros(1), "text": torch.zeros(1)}, tmp_path / "latents")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model_index.json").write_text('{"_class_name": "WanPipeline", "boundary_ratio": 0.875}')
    ranks(2, check_experts, tmp_path)


def check_examples(folder):
    names = {"name": str(folder / "model"), "options": VIDEO | {"num_frames": 5, "num_inference_steps": 1}}
    names |= {"latents": torch.randn(1, 16, 3, 2, 6), "text": torch.randn(1, 5, 16)}
    for code in examples(ROOT / "docs/diffusion.md"):
        exec(code, names)
    assert names["video"].shape == (5, 16, 48, 3)
    assert all(p.grad is not None for p in names["transformer"].blocks.parameters())


def test_the_manuals_examples_run(ranks, folder):
    ranks(2, check_examples, folder)
