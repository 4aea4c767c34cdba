"""Which of Megatron's attention settings sp_train applies, which cannot matter to it, and the refusal of the rest."""

import inspect
import re
from dataclasses import MISSING, fields

from megatron.core.transformer import TransformerConfig

from sp_train.arguments import ArgumentError, require
from sp_train.errors import suggest

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")

# Megatron adds settings with each release. One counts as attention's if its name says so.
OF_ATTENTION = re.compile(
    r"^(?!moe_|mtp_).*(attention|attn|softmax|softcap|logit|window|sink|alibi|flash|query_key|batch_invariant"
    r"|context_parallel|(^|_)(qk|cp)(_|$))"
)
APPLIED = {
    "attention_dropout",
    "attn_logit_softcapping",
    "context_parallel_size",
    "cp_comm_type",
    "hierarchical_context_parallel_sizes",
    "num_attention_heads",
    "softmax_scale",
    "softmax_type",
    "window_attn_skip_freq",
    "window_size",
}
HARMLESS = {
    # Megatron applies these before or after core attention.
    "attention_latent_norm_epsilon",
    "attention_output_gate",
    "ep_overlap_early_attn_memory_release",
    "multi_latent_attention",
    "mup_attn_scale_power",
    "qk_head_dim",
    "qk_l2_norm",
    "qk_layernorm",
    "qk_pos_emb_head_dim",
    # These choose among Megatron's kernels. The softmax is in fp32 here, so it needs no scaling by layer.
    "apply_query_key_layer_scaling",
    "attention_backend",
    "attention_softmax_in_fp32",
    "flash_attention_version",
    "masked_softmax_fusion",
    # These reach core attention as a micro-batch's own `packed_seq_params.cp_group`.
    "dynamic_context_parallel",
    "hybrid_context_parallel",
    "max_seqlen_per_dp_cp_rank",
    "min_dynamic_context_parallel_size",
    # These are read only under `qk_clip`, which is refused.
    "qk_clip_alpha",
    "qk_clip_threshold",
}
SEES_AHEAD = "_sp_train_sees_ahead"  # marks the config of a model with a layer that is not causal, for `split_batch`


def check_config(config: TransformerConfig, comm_type: str, size: int) -> None:
    """`size` is that of the context-parallel group."""
    _refuse_unknown_settings(config)
    softmax_type = getattr(config, "softmax_type", "vanilla")
    for name, value, choices in ("cp_comm_type", comm_type, COMM_TYPES), ("softmax_type", softmax_type, SOFTMAX_TYPES):
        if value not in choices:
            raise ArgumentError(f"{name}={value!r} is unknown.{suggest(value, choices)}")
    wanted = f"{size}, the size of the context-parallel group that Megatron has built"
    require(config.context_parallel_size == size, "context_parallel_size", config.context_parallel_size, wanted)
    if comm_type == "a2a+p2p":
        sizes = config.hierarchical_context_parallel_sizes
        wanted = f'[a2a ranks, p2p ranks] with a product of {size}, for cp_comm_type="a2a+p2p"'
        fits = sizes is not None and len(sizes) == 2 and sizes[0] * sizes[1] == size
        require(fits, "hierarchical_context_parallel_sizes", sizes, wanted)
    if getattr(config, "mtp_num_layers", None) and size > 1:
        from megatron.core.transformer.multi_token_prediction import roll_tensor

        across_ranks = "cp_group" in inspect.signature(roll_tensor).parameters
        wanted = "None with this megatron-core, which shifts the labels within each rank's tokens. Or upgrade it"
        require(across_ranks, "mtp_num_layers", config.mtp_num_layers, wanted)


def window_of(config: TransformerConfig, layer_number: int) -> tuple[int | None, int | None]:
    """Layers count from 1. None is no bound."""
    skip = getattr(config, "window_attn_skip_freq", None)
    windowed = skip is None or (layer_number % skip if isinstance(skip, int) else skip[layer_number - 1])
    left, right = config.window_size if config.window_size and windowed else (-1, -1)
    return None if left < 0 else left, None if right < 0 else right


def _refuse_unknown_settings(config: TransformerConfig) -> None:
    # A model's own subclass may switch a setting on by giving it a new default, so Megatron's default counts.
    for name, field in {field.name: field for field in (*fields(config), *fields(TransformerConfig))}.items():
        if not OF_ATTENTION.match(name) or name in APPLIED or name in HARMLESS:
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if getattr(config, name) != default:
            raise ArgumentError(
                f"{name}={getattr(config, name)!r} is an attention setting that sp_train does not apply, and does not "
                f"know to be harmless. Leave it at {default!r}, or use Megatron's own attention."
            )
