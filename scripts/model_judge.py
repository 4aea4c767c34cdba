"""Judges one model type on two ranks, on other weights, lengths, batches and strategies than its own check uses."""

import copy
import re
import traceback
from itertools import zip_longest

import torch
import torch.distributed as dist
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.models.auto import modeling_auto

import sp_train
import sp_train.models.parallelize
from scripts.model_configs import default_config
from scripts.model_table import EXACT, REFUSED, UNBUILT, WRONG
from sp_train.compat.copies import from_config
from sp_train.models.families.tested import FAMILIES
from sp_train.models.parts import find_parts
from sp_train.models.sharding import sharding_of
from sp_train.verify.cases import Case, Sampler
from sp_train.verify.ranks import sharded_step
from sp_train.verify.step import build, compare, rounding, shrink, take_step
from sp_train.verify.verdict import inputs_beyond_text

SEEING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TYPES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - SEEING.keys()) + sorted(SEEING)
UNIT, SEED = 12, 1
MODALITIES = {
    "image": "pixel_values|.*_patches|image_pixel_values",
    "video": "pixel_values_videos",
    "audio": "(audio_)?input_features|input_values",
}


def further_cases(sampler):
    """Beyond the kinds that the check draws."""
    square = sampler.rows([sampler.text(64), sampler.text(40)], left=[1])  # as many tokens as many a head is wide
    square["labels"][:, :-9] = -100
    short = sampler.rows([sampler.text(3)])
    packed = sampler.packed("", [sampler.text(length) for length in (7, 31, 18)])
    del packed.batch["position_ids"]
    packed.batch.update(cu_seq_lens_q=torch.tensor([0, 7, 38, 56]), attention_mask=torch.ones(1, 56, dtype=torch.long))
    return [
        Case("labels at the end", square, square),
        Case("three tokens", short, short),
        Case("packed by lengths", packed.batch, packed.plain),
    ]


def structural_refusal(kind, model_type):
    """A model that is refused for what it is made of need not be able to run."""
    try:
        with torch.device("meta"):
            skeleton = from_config(kind, default_config(model_type), "eager")
        sp_train.models.parallelize.refuse_unsharded_parts(find_parts(skeleton), sp_train.Adapter())
    except Exception as error:
        return str(error) if isinstance(error, sp_train.UnsupportedModelError) else None


def model_class(model_type):
    config = transformers.CONFIG_MAPPING[model_type]
    sees = model_type in SEEING
    return (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if sees else MODEL_FOR_CAUSAL_LM_MAPPING)[config]


def prepare(model_type):
    """On the first rank: a result, or the small model's class and configuration and the plain model's steps."""
    kind = None
    try:
        kind, config = model_class(model_type), default_config(model_type)
        suspect = re.search(r"mamba|conv|ssm|recurrent|time_step|lstm", repr(config.get_text_config()))
        suspect = suspect or getattr(config, "is_encoder_decoder", False)
        if suspect and model_type not in FAMILIES and (why := structural_refusal(kind, model_type)):  # saves time
            return {"verdict": REFUSED, "why": why}, None
        small = shrink(kind, config, UNIT, SEED)
        further = further_cases(Sampler(small.model, UNIT, SEED + 1))
        steps = small.steps + [(case, take_step(copy.deepcopy(small.model), case.plain)) for case in further]
        return None, (kind, small.config, steps)
    except Exception as error:
        if kind and (why := structural_refusal(kind, model_type)):
            return {"verdict": REFUSED, "why": why}, None
        return {"verdict": UNBUILT, "why": repr(error), "trace": traceback.format_exc()}, None


def media_of(kind, adapter, cases, exact):
    """For each modality that the model takes: whether it is exact or refused. `exact` names the cases that ran."""
    arguments, found = inputs_beyond_text(kind), {}
    for modality, pattern in MODALITIES.items():
        if keys := [name for name in arguments if re.fullmatch(pattern, name)]:
            own = [case.name in exact for case in cases if modality in case.media and not case.packed]
            if set(keys) <= set(adapter.refused_inputs) or not all(own):
                found[modality] = "refused"
            else:
                found[modality] = "yes" if own else "not tried"
    return found


def tower_of(adapter):
    if adapter.media is None or not adapter.media.divides_tower:
        return "whole"
    return "by patches" if any(getattr(x, "splits_pictures", False) for x in adapter.media.vision) else "by pieces"


def out_of_step(order):
    """The first weight whose gradient does not come at the same turn on all ranks, as ZeRO and FSDP need it to."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, order)
    return next((" or ".join(map(str, turn)) for turn in zip_longest(*everyone) if len(set(turn)) > 1), None)


def judge(model_type, rank):
    sp_train.enable()
    result, prepared = prepare(model_type) if rank == 0 else (None, None)
    shared = [prepared and (*prepared[:2], [(case, None) for case, _ in prepared[2]])]
    dist.broadcast_object_list(shared)
    if shared[0] is None:
        return result
    kind, config, steps = prepared or shared[0]
    try:
        model = sp_train.parallelize(build(kind, config, "sp_ring", SEED))
    except sp_train.UnsupportedModelError as error:
        return {"verdict": REFUSED, "why": str(error)}

    errors, bounds, refused, order = {}, {}, [], []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    for index, (case, wanted) in enumerate(steps):
        order.clear()
        try:
            got = sharded_step(model, ("sp_ring", "sp_ulysses")[index % 2], case)
        except sp_train.UnsupportedModelError:
            refused.append(case.name)
        else:
            if weights := out_of_step(order):
                return {"verdict": WRONG, "why": f"{case.name}: the ranks' next gradient is that of {weights}"}
            errors[case.name] = compare(got, wanted).worst if wanted else 0.0
            if errors[case.name] > 1:
                bounds[case.name] = rounding(build(kind, config, "eager", SEED), case, wanted)
    adapter, worst = sharding_of(model).adapter, max(errors, key=errors.get)
    media = media_of(kind, adapter, [case for case, _ in steps], errors)
    return {
        "verdict": EXACT if all(errors[name] <= bound for name, bound in bounds.items()) else WRONG,
        "rounding": bounds,
        "why": f"{worst}: {errors[worst]:.3g} times the bound",
        "lean": adapter.lean and (adapter.media is not None or "yes" not in media.values()),
        "tiled": adapter.tiled_loss,
        "packing": not any(case.packed and case.name in refused and not case.media for case, _ in steps),
        "media": media,
        "tower": tower_of(adapter),
        "errors": errors,
        "refused": refused,
    }
