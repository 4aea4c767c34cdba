"""A configuration's small relatives: the same kinds of layer, but narrow, shallow, and with every length cut short."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from sp_train.compat.copies import from_config
from sp_train.models.parts import find_parts

VOCABULARY, WIDTH, POSITIONS = 256, 32, 512
PATCHES = 8  # along an image's side
MOST_PARAMETERS = 80_000_000  # of a copy that has to keep all its layers

# What a setting is, going by its name.
TOWER = re.compile(r"vision|visual|audio|image|video|vq|speech|perceiver|encoder|sam_|vit|codec|resampler")
HIDDEN = ("hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
ANY_HEADS = re.compile(r"(heads|n_head|query_groups|heads_per_layer)$")
KEY_HEADS = re.compile(r"key_value_heads|kv_heads|kv_n_heads|query_groups|num_key_heads")
HEAD_WIDTH = re.compile(r"head_?dim|head_size|d_head|dim_head|d_kv|kv_channels|rotary_dim")
OTHER_WIDTH = re.compile(
    r"hidden|intermediate|ffn|dff|d_ff|dim|rank$|width|d_model|embd|inner|embedding_size|(in|out)put_size|"
    r"(downsample|nemo_conv|base)_channels|out_channel$"
)
INPUT_WIDTHS = ("patch_dim", "input_size", "audio_embed_dim")  # of what a processor makes
TOKEN = re.compile(r"_ids?$|token_index$")
VOCABULARIES = re.compile(r"vocab(_size)?($|_base|_per)|codebook_size|num_embeddings")
LENGTH = re.compile(r"window|chunk|floor|topk$|budget|original_max|local_(attention|tokens)|block_size|extent|distance")
MOST_POSITIONS = re.compile(r"max_(position|seq|target)|n_positions|n_ctx|seq_len$|model_max_length|context_length")
NO_LENGTH = re.compile(r"layer|theta|scal|seed|rate|multiple|divisible|image|img|patch|video|audio|vision|mm_|offset")
LAYER_INDICES = re.compile(r"layers$|layer_ids$|idxs$|indexes$|indices$")
# Towers from timm whose sizes are in its code, and not in their configurations.
TIMM_SIZES: dict[str, dict[str, Any]] = {
    "fastvit_mci3": {"model_args": {"layers": [1] * 5, "embed_dims": [WIDTH] * 5}, "image_size": 128, "patch_size": 64},
    "mobilenetv5_300m_enc": {"model_args": {"channel_multiplier": 0.05}, "image_size": 128},
}


@dataclass(frozen=True)
class _Plan:
    heads: int
    length: int  # for windows, chunks and the like
    thorough: bool  # also takes every unknown large number for a length, since that is what could hide a difference
    fits_data: bool = False  # keeps the vocabulary, the positions and the sizes of images
    depth: tuple[int, int] = (0, 0)  # the layers that there are, and how many to keep
    widths: dict[int, int] = field(default_factory=dict)  # hidden sizes, old to new: other parts must still fit them
    tokens: dict[int, int] = field(default_factory=dict)


def small_configs(
    kind: type[PreTrainedModel], config: PreTrainedConfig, length: int, for_real_data: bool
) -> Iterator[PreTrainedConfig]:
    """From the smallest on. Names tell only so much, so the caller takes the first whose model runs.

    If none can even be built, the first one's error is raised.
    """
    plans = [_Plan(heads, length, thorough=heads == 2, fits_data=for_real_data) for heads in (2, 4)]
    plans.append(_Plan(2, length, thorough=False, fits_data=True))
    errors = []
    for plan in plans:
        try:
            deep = _apply(config, plan)
            small = deep if plan is plans[-1] else _shallow(kind, config, plan, deep)
            if (size := _skeleton(kind, small).num_parameters() if small is deep else 0) > MOST_PARAMETERS:
                raise ValueError(f"{size:,} parameters are left")
        except Exception as error:
            errors.append(error)
        else:
            yield small
    if len(errors) == len(plans):
        raise errors[0]


def _skeleton(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return from_config(kind, config, "eager")


def _shallow(kind: type[PreTrainedModel], config: PreTrainedConfig, plan: _Plan, deep: PreTrainedConfig) -> Any:
    """The first few layers, if those are one of every kind."""

    def kinds_of_layer(config: PreTrainedConfig) -> list[tuple[str, str]]:
        layers = find_parts(_skeleton(kind, config)).layers
        lists = [v for _, v in sorted(vars(config.get_text_config()).items()) if isinstance(v, list | tuple)]
        lists = [v for v in lists if len(v) == len(layers) and len(set(map(repr, v))) <= 4]  # not their indices
        return [(_describe(layer), repr([v[index] for v in lists])) for index, layer in enumerate(layers)]

    try:
        kinds = kinds_of_layer(deep)
        enough = max(2, *(kinds.index(one) + 1 for one in kinds))
        # Where the last layers are of a kind of their own, a shorter model's last ones may be too.
        for depth in sorted({min(enough, 12), enough}):
            if {listed for _, listed in kinds[:depth]} == {listed for _, listed in kinds} and depth < len(kinds):
                shallow = _apply(config, replace(plan, depth=(len(kinds), depth)))
                if {one for one, _ in kinds_of_layer(shallow)} == {one for one, _ in kinds}:
                    return shallow
    except Exception:  # its layers depend on their number in some other way
        pass
    return deep


def _describe(layer: nn.Module) -> str:
    def traits(module: nn.Module) -> list[Any]:
        named = ((name, value) for name, value in vars(module).items() if not re.search(r"idx|index|_id$|_num", name))
        return [trait for trait in named if isinstance(trait[1], bool | int | str | None)]

    return repr([(type(module).__name__, traits(module)) for module in layer.modules()])


def _apply(config: PreTrainedConfig, plan: _Plan) -> PreTrainedConfig:
    settings = config.to_dict()
    sections = list(_sections(settings, tower=False))
    # The language model's come last, so that they win.
    hidden = (_hidden(section, tower, plan) for section, tower in sorted(sections, key=lambda pair: not pair[1]))
    ids = {v for section, _ in sections for k, vs in section.items() if TOKEN.search(k) for v in _listed(vs)}
    large = sorted(v for v in ids if type(v) is int and v >= VOCABULARY // 2)
    tokens = {} if plan.fits_data else {old: VOCABULARY // 2 + new for new, old in enumerate(large)}
    plan = replace(plan, widths=dict(filter(None, hidden)), tokens=tokens)
    return type(config).from_dict(_shrink(settings, plan, tower=False, outer={}))


def _sections(settings: dict[str, Any], tower: bool) -> Iterator[tuple[dict[str, Any], bool]]:
    yield settings, tower
    for key, value in settings.items():
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            yield from _sections(value, tower or bool(TOWER.search(key)))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _first(section: dict[str, Any], keys: tuple[str, ...]) -> int:
    return next((section[key] for key in keys if type(section.get(key)) is int), 0)


def _hidden(section: dict[str, Any], tower: bool, plan: _Plan) -> tuple[int, int] | None:
    """The old and the new hidden size. Heads keep their width, because the rotary settings are made for it."""
    hidden, heads = _first(section, ("embed_dim", *HIDDEN) if tower else HIDDEN), _first(section, HEADS)
    if not hidden:
        return None
    dim = _first(section, ("head_dim", "v_head_dim"))
    if not heads or hidden % heads or (dim and dim * heads != hidden):
        return hidden, min(hidden, 2 * WIDTH)
    return hidden, hidden // heads * min(heads, plan.heads)


def _shrink(section: dict[str, Any], plan: _Plan, tower: bool, outer: dict[str, Any]) -> dict[str, Any]:
    known = {key: value for key, value in (*outer.items(), *section.items()) if value is not None}
    own_width = dict(filter(None, [_hidden(section, tower, plan)]))
    layers, kept = (_first(section, ("num_hidden_layers", "depth")), 2) if tower else plan.depth

    def shrunk(key: str, value: Any) -> Any:
        if key == "image_grid_pinpoints" and not plan.fits_data:  # multiples of the tower's image size
            return [[side := shrunk("vision_config", section["vision_config"])["image_size"], side], [2 * side, side]]
        if key == "projector_patch_to_query_dict" and not plan.fits_data:  # by the number of an image's patches
            vision = shrunk("vision_config", section["vision_config"])
            return {(vision["image_size"] // vision["patch_size"]) ** 2: 16}
        if key == "insert_layer_id":  # of a tower, which keeps two layers
            return min(value, 0)
        if key == "mamba_d_head":  # the heads must fill the mixer's width
            return "auto"
        if key == "mamba_headdim":
            return shrunk("hidden_size", section["hidden_size"]) * section["mamba_expand"] // plan.heads
        if isinstance(value, dict):
            if key == "per_layer_config":
                value = {index: part for index, part in value.items() if not layers or int(index) < kept}
            inner = tower or bool(TOWER.search(key))
            return _shrink(value, plan, inner, {} if inner != tower else known)
        if (
            isinstance(value, list | tuple | str)
            and layers
            and len(value) == layers
            and (not tower or re.search("layer_types|depths|_sizes$", key))
        ):
            value = value[:kept] if not isinstance(value, str) or key.endswith("pattern") else value
        elif isinstance(value, list | tuple) and LAYER_INDICES.search(key) and all(type(v) is int for v in value):
            if key.startswith("deepstack"):  # its levels go to the first layers, and in a deep model never to the last
                return [0][: len(value)]
            return list(range(len(value)))[:2] if tower else [v for v in value if not layers or v < kept]
        if isinstance(value, list | tuple):
            return type(value)(shrunk(key, item) if type(item) in (int, float) else item for item in value)
        if type(value) is int and not TOKEN.search(key):
            widths = plan.widths if re.match(r"out|text|proj", key) else plan.widths | own_width
            return _number(key, value, known, widths, plan, tower)
        return plan.tokens.get(value, value) if type(value) is int else _other(key, value)

    small = {key: shrunk(str(key), value) for key, value in section.items() if key != "quantization_config"}
    if sizes := TIMM_SIZES.get(section.get("architecture", "")):
        small |= sizes | {"model_args": (small.get("model_args") or {}) | sizes["model_args"]}
    return small


def _number(key: str, value: int, section: dict[str, Any], widths: dict[int, int], plan: _Plan, tower: bool) -> int:
    if re.fullmatch(r"(num|n)_(hidden_|decoder_)?layers?|(de|en)coder_layers|layers|num_blocks|depth", key):
        return min(value, 2) if tower else plan.depth[1] if value == plan.depth[0] else value
    if key == "vision_feature_layer":
        return max(min(value, 1), -2)
    if ANY_HEADS.search(key):
        queries = section["linear_num_value_heads"] if key == "linear_num_key_heads" else _first(section, HEADS)
        if key == "index_n_heads" and value == section.get("num_key_value_heads") != queries:  # one for each key head
            return plan.heads // 2
        return min(value, plan.heads // 2 if KEY_HEADS.search(key) and value != queries else plan.heads)
    if re.search(r"n_?groups$", key):  # of Mamba's heads
        return min(value, 2)
    if HEAD_WIDTH.search(key):
        return value
    if re.search(r"experts_per|moe_k$|moe_top_?k|^top_k|selected_experts|(n|num_expert)_group$|o_groups", key):
        return min(value, 2)
    if key == "topk_group":
        return 1
    if re.search(r"experts$|expert_num$", key):
        return min(value, 4)
    if VOCABULARIES.search(key):
        return value if plan.fits_data else min(value, VOCABULARY)
    if tower and re.search("^pos_emb_|^position_embedding_size", key):  # counted in patches
        return value if plan.fits_data else min(value, PATCHES**2)
    if OTHER_WIDTH.search(key) and key not in INPUT_WIDTHS:
        # A pixel shuffle makes the tower's states as wide as its MLP.
        feeds_forward = (
            re.search(r"intermediate|ff|inner|mlp|rank|moe|expert", key) and "pixel_shuffle_ratio" not in section
        )
        merged = (
            new * n for n in (1, 2, 3, 4) for old, new in widths.items() if old * n == value and not feeds_forward
        )
        return next(merged, min(value, WIDTH))
    if key == "image_size" and type(section.get("patch_size")) is int and not plan.fits_data:
        return min(value, PATCHES * section["patch_size"])
    if key == "num_position_embeddings" and "image_size" in section and not plan.fits_data:
        return min(value, PATCHES**2)
    if key == "max_source_positions" and tower and not plan.fits_data:  # Whisper's: a window of two seconds
        return min(value, 100)
    if key == "index_kpool":  # the budget is whole pools
        return min(value, 2)
    if key == "mm_tokens_per_image" and not plan.fits_data:
        return min(value, 4)
    if tower:
        return value
    if MOST_POSITIONS.search(key) and not LENGTH.search(key):
        if "dynamic" in repr(section.get("rope_parameters")):
            return 2 * plan.length
        return max(value, POSITIONS) if plan.fits_data else POSITIONS
    if (LENGTH.search(key) and "layer" not in key) or (plan.thorough and value > 16 and not NO_LENGTH.search(key)):
        return min(value, plan.length)
    return value


def _other(key: str, value: Any) -> Any:
    """No randomness. And a cap or an auxiliary loss must be strong enough to show."""
    if type(value) is float and value > 0:
        if re.search(r"drop|jitter|noise", key):
            return 0.0
        if key == "qk_scale_factor":  # a sharp softmax would magnify rounding
            return min(value, 1.25)
        if "sparsity" in key:  # so would a norm of the few values that are left in a narrow layer
            return min(value, 0.5)
        if re.search(r"soft_?cap", key):
            return min(value, 2.0)
        if key.endswith("aux_loss_coef"):
            return 0.5
    return True if key == "output_router_logits" else value
