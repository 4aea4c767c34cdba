"""The benchmark's rows on towers: one large picture, and types whose pieces the check has found by trial."""

from dataclasses import replace
from functools import partial
from statistics import median

import transformers

import sp_train
from sp_train.verify.cases import Sampler
from sp_train.verify.images import Noise
from sp_train.verify.shrink import small_configs
from sp_train.verify.step import build as build_small

from .comparing import Figure, agreement, peak, record, step, timed, until
from .contenders import OURS, Contender, build, ours
from .workloads import qwen3_vl, video

FOUND_BY_TRIAL = ("kimi_k25", "llava_next_video", "video_llama_3")


def picture(setup):
    """From one picture's pixels to the language model's inputs, and backward."""
    config, side = qwen3_vl(setup.scale), 2 * int((setup.tokens / 5) ** 0.5)
    batch = video(config, setup.tokens // 3 + 8, side)  # of a single frame
    divided, plain = ours(setup, config, batch), build(config, "sdpa", setup.device, setup.dtype)
    repeated = Contender(plain, lambda: plain(**{key: value.to(setup.device) for key, value in batch.items()}))

    def front_end(contender, weight):
        def forward():
            inputs = until(contender.model.model.language_model, contender.forward)
            features = inputs["inputs_embeds"], *inputs["deepstack_visual_embeds"]
            return sum(x.float().square().sum() for x in features) * weight / setup.tokens

        return Contender(contender.model, forward)

    contenders, results = {OURS: front_end(divided, setup.ranks), "repeated": front_end(repeated, 1)}, {}
    for name, contender in contenders.items():
        record(results, name, contender, "model.visual.blocks.0.attn.qkv.weight")
    steps = {name: partial(step, contender) for name, contender in contenders.items()}
    label = f"One picture of {side**2:,} patches, trainable tower, against the tower repeated on each rank"
    figure = timed("picture", label, setup, steps, agreement(setup, results))
    shares = [1 / ratio for ratio in figure.details["ratios"]]
    yield replace(figure, value=median(shares), details=figure.details | {"ratios": shares}, form="{:.3g}x the time")


def flat_found(setup):
    """Half of the ranks with half of the frames, and then all. The models are the check's shrunken ones."""
    each = setup.scale.tokens // 64 or 4  # frames for each rank
    for model_type in FOUND_BY_TRIAL:
        whole = transformers.AutoConfig.for_model(model_type)
        kind, peaks = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(whole)], {}
        config = next(small_configs(kind, whole, 64, for_real_data=False))
        sampler = Sampler(build_small(kind, config, "eager", seed=0))
        for size in (setup.ranks // 2, setup.ranks):
            sp_train.enable(size=size)
            model = sp_train.parallelize(build_small(kind, config, setup.attention, seed=0)).to(setup.device)
            model.activation_checkpointing_enable()
            batch = sampler.video_case(Noise(8, 8, each * size)).batch
            batch = {key: x if key.startswith("pixel") else x.to(setup.device) for key, x in batch.items()}
            contender = Contender(model, partial(_loss, model, batch))
            peaks[f"{each * size} frames on {size}"] = peak(setup, contender.step)
        half, doubled = peaks.values()
        label = f"Peak memory of a rank, {' against '.join(reversed(peaks))}: a shrunken {model_type}"
        yield Figure(f"flat-{model_type}", label, doubled / half, "bytes", peaks)


def _loss(model, batch):
    return model(**batch).loss
