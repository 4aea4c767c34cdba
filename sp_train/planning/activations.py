"""The activations that the busiest rank holds at the peak of a step, counted tensor by tensor.

A step peaks in the vision tower, in the loss, or in some layer's forward or backward. That comes on top of what the
layers before it have saved.
"""

import math
from dataclasses import dataclass

from sp_train.layout.placement import Layout
from sp_train.memory.policy import LayerPolicy, layer_tile_tokens
from sp_train.memory.tiles import tile_tokens
from sp_train.models.media.encoding import ACCELERATOR_CHUNK, CPU_CHUNK
from sp_train.planning.attention import attention_memory
from sp_train.planning.job import FP32, Job, LayerMemoryPolicy
from sp_train.planning.shape import LayerShape

NORM_BACKWARD = 7  # fp32 copies of its input that are alive in an RMS norm's backward, the saved ones included
MIXER_VALUES, MIXER_SUMS = 10, 16  # copies of its inner width that a delta net saves: as they are, and in fp32


@dataclass(frozen=True)
class Activations:
    saved: float  # on the device from forward to backward: checkpoints, attention outputs and what the tower keeps
    peak: float
    offloaded: float


def activations(job: Job, layout: Layout, tokens: int, layer_memory: LayerMemoryPolicy | None = None) -> Activations:
    shape, size = job.shape, job.element_size
    layer_memory = layer_memory or LayerMemoryPolicy(not layout.overlap, keep_attention=len(shape.layers))
    own = math.ceil(tokens / layout.size)
    lean = shape.adapter.lean and (shape.adapter.media or not (shape.tower and job.media_share))
    embedded = own if lean else tokens  # or else the model's two ends run on the whole sequence
    saved, peak = _tower(job, tokens * job.media_share / (layout.size if shape.divides_tower else 1))
    saved += sum(2 * own * attention.dim * size for attention in shape.attentions)  # rotary tables
    saved += _norm(job, embedded, shape.layer_embeddings)
    peak = max(peak, _norm_backward(job, embedded, shape.layer_embeddings))
    # A tied output layer's gradient waits for the embedding's.
    tied_gradient = shape.vocabulary * shape.hidden * size * (shape.tied and job.trains_layers)

    if layer_memory.offload_activations and not job.trains_layers:
        saved += embedded * shape.hidden * size  # a frozen embedding's output is a leaf, which autograd holds on to
    during_forward = _input_embeddings(job, embedded)

    offloaded = prefetched = 0.0
    needs: dict[tuple[LayerShape, LayerPolicy], tuple[float, float]] = {}
    for layer, policy in zip(shape.layers, layer_memory.per_layer(shape), strict=True):
        if (layer, policy) not in needs:
            needs[layer, policy] = _layer(job, layer, policy, layout, own, layer_memory.tiled_layers)
        kept, working = needs[layer, policy]
        peak = max(peak, saved + tied_gradient + kept + working + prefetched * (not layer_memory.tiled_layers))
        if attention := layer.attention:  # in forward, which can be the peak when backward goes by tiles
            peak = max(peak, saved + during_forward + kept + own * attention.inputs * size)
        prefetched = kept * policy.offload
        saved, offloaded = saved + kept - prefetched, offloaded + prefetched
    return Activations(saved, max(peak, saved + _loss(job, own, embedded, layer_memory.tiled_layers)), offloaded)


def _input_embeddings(job: Job, tokens: int) -> float:
    """Held until the last layer's forward ends: embeddings without and with media, and the features that arrived."""
    states, tower = tokens * job.shape.hidden * job.element_size, job.shape.tower
    if tower is None or not job.media_share:
        return states
    return 2 * states + (2 * tower.outputs - 1) * job.media_share * states  # those for later layers are copied


def _layer(
    job: Job, layer: LayerShape, policy: LayerPolicy, layout: Layout, own: int, tiled: bool
) -> tuple[float, float]:
    """What it keeps from forward to backward, and what its backward adds."""
    size, attention = job.element_size, layer.attention
    states = own * job.shape.streams * job.shape.hidden * size
    keeps_output = policy.recompute and policy.keep_attention
    output = operands = in_attention = indices = 0.0
    if attention:
        output = own * (attention.outputs * size + attention.heads * FP32)  # with its log-sum-exp
        operands, buffers, indices = attention_memory(job, attention, layout, own, keeps_output)
        in_attention = states + output + buffers  # with the gradients of the residual stream and of the output
        if layout.head_degree > 1 and not keeps_output:  # the exchanged output is among the operands
            in_attention -= output
    output += indices
    norm = _branch_input(job, own)
    later_norms = (layer.norms - 1) * norm
    held = _before_attention(job, layer, own) + operands

    if not policy.recompute:
        later = later_norms + _mlp_saved(job, layer, own)
        return held + output + later, max(states + _mlp_backward(job, layer, own), in_attention - later)
    kept, repeated = states + output * keeps_output, output * (not keeps_output)
    if not tiled:
        held -= states * (size == FP32 or job.compiles)  # the first norm then saves the checkpoint itself
        in_mlp = states + later_norms + _tiled_mlp(job, layer, own)
        norm_backward = _norm_backward(job, own, job.shape.streams * job.shape.hidden)
        in_norm = states + max(layer.norms - 2, 0) * norm + norm_backward * (1 - 1 / NORM_BACKWARD)  # less its input
        return kept, repeated + held + max(in_attention, in_mlp, in_norm)

    tile, trained = _tile(job, own, layer), job.gathered_parameters(layer) * job.trains_layers
    parts = _before_attention(job, layer, tile), _mlp_saved(job, layer, tile) + _mlp_backward(job, layer, tile)
    # Divided experts run in a pass of their own.
    in_tile = max(parts) if job.ep_size > 1 and layer.experts_per_token else sum(parts)
    in_tiles = 2 * states + output + trained * FP32 + max(in_tile, trained * size)
    in_mixer = 2 * states + _mixer(job, layer, own) if layer.mixer else 0  # it runs on all tokens, as attention does
    return kept, repeated + in_mixer + operands + max(in_attention, in_tiles)


def _before_attention(job: Job, layer: LayerShape, tokens: int) -> float:
    """What a layer has saved by the end of its mixer, or until it attends. Attention's own q, k and v are apart."""
    size, attention = job.element_size, layer.attention
    held = _branch_input(job, tokens) + _mixer(job, layer, tokens)
    if attention:
        held += _norm(job, tokens, attention.normed)
        if not attention.latent:  # rotation does not save its input, as a projection does
            held -= tokens * attention.normed * size
    return held


def _branch_input(job: Job, tokens: int) -> float:
    """What is saved on the way from the residual stream into attention or the MLP. Several streams are gated too."""
    shape = job.shape
    gates = (shape.streams + 2) * shape.hidden * job.element_size * (shape.streams > 1)
    return _norm(job, tokens, shape.streams * shape.hidden) + tokens * gates


def _mixer(job: Job, layer: LayerShape, tokens: int) -> float:
    return tokens * layer.mixer * (MIXER_VALUES * job.element_size + MIXER_SUMS * FP32)


def _norm(job: Job, tokens: float, width: int) -> float:
    """What a norm keeps for backward: its input in fp32, then for the weights' sake its result, unscaled and scaled."""
    if job.compiles:  # only its input and its result
        return 2 * tokens * width * job.element_size
    unscaled = 0 if not job.trains_layers else FP32 if job.shape.scales_in_fp32 else job.element_size
    return tokens * width * (FP32 + unscaled + job.element_size)


def _norm_backward(job: Job, tokens: float, width: int) -> float:
    """At its peak. Compiled, it holds only its input and two gradients."""
    return tokens * width * (3 * job.element_size if job.compiles else NORM_BACKWARD * FP32)


def _mlp_saved(job: Job, layer: LayerShape, tokens: int) -> float:
    """The gate, its activation, the up projection and their product. Experts get a copy of the token, and make two.

    Divided experts are taken to receive as many tokens on each rank. Both exchanges leave one more copy. LoRA on
    experts is added to a copy of their weights.
    """
    inner = 3 if job.compiles else 4  # the activation is not saved
    copies = (3 + 2 * (job.ep_size > 1)) * layer.experts_per_token
    return (tokens * (inner * layer.mlp + copies * job.shape.hidden) + _adapted_experts(job, layer)) * job.element_size


def _mlp_backward(job: Job, layer: LayerShape, tokens: int) -> float:
    """With the gradient of its largest weight."""
    size, hidden = job.element_size, job.shape.hidden
    if layer.experts_per_token:
        weights = (job.gathered_parameters(layer) if job.trains_layers else _adapted_experts(job, layer)) * 2 / 3
    else:
        weights = hidden * layer.mlp * job.trains_layers
    # Divided experts may peak earlier, in the recomputation, when their results have come back and are weighted.
    returning = (2 + layer.routes_in_fp32) * layer.experts_per_token * hidden * (job.ep_size > 1)
    return max(tokens * (2 * layer.mlp + hidden) + weights, tokens * returning) * size


def _adapted_experts(job: Job, layer: LayerShape) -> float:
    return layer.expert_parameters / job.ep_size if job.adapter_parameters.experts else 0


def _tiled_mlp(job: Job, layer: LayerShape, own: int) -> float:
    """In a layer that is otherwise whole. Only a dense MLP is tiled there."""
    size, hidden = job.element_size, job.shape.hidden
    if layer.experts_per_token:
        return _mlp_saved(job, layer, own) + _mlp_backward(job, layer, own)
    tile, weights = _tile(job, own, layer), 3 * hidden * layer.mlp * job.trains_layers
    in_tile = tile * ((6 - job.compiles) * layer.mlp + hidden)
    if tile == own:
        return (in_tile + weights) * size
    # The input's gradient is put together. The weights' are summed in fp32, and rounded when the tiles are gone.
    return (max(in_tile, weights) + own * hidden) * size + weights * FP32


def _loss(job: Job, own: int, normed: int, tiled: bool) -> float:
    """With the final norm, which runs on `normed` tokens."""
    shape, size = job.shape, job.element_size
    # With a few labels fewer, there may be fewer tiles and so larger ones.
    tile = (
        min(own, job.tile_tokens or tile_tokens(shape.vocabulary, job.device_type))
        if shape.adapter.tiled_loss
        else normed
    )
    logits, weights = tile * shape.vocabulary, shape.vocabulary * shape.hidden * job.trains_layers
    # Logits and their copy in fp32, which becomes their gradient; then only that, and the tile's weight gradient.
    forward, backward = logits * ((size if job.compiles else FP32) + size), (logits + weights) * size
    if tile < own and size == FP32:  # the matrix product adds to the sum, and nothing is rounded
        backward = logits * size
    in_tile = max(forward, backward) + weights * FP32 * (tile < own)
    if tiled:
        return 3 * normed * shape.hidden * size + in_tile
    in_head = _norm(job, normed, shape.hidden) + own * shape.hidden * size + in_tile
    return max(in_head, _norm_backward(job, normed, shape.hidden))


def _tower(job: Job, tokens: float) -> tuple[float, float]:
    """What is held of this many visual tokens while the layers run, and the tower's own peak."""
    tower, size = job.shape.tower, job.element_size
    if tower is None or not tokens:
        return 0.0, 0.0
    chunks = math.ceil(tokens * tower.patches * tower.pixels / (CPU_CHUNK if job.cpu else ACCELERATOR_CHUNK))
    patches = tokens * tower.patches / (chunks if job.shape.divides_tower else 1)
    pixels, states = patches * tower.pixels * size, patches * tower.hidden * size
    features = tower.outputs * tokens * job.shape.hidden * size
    if not job.trains_tower:
        return 0.0, max(pixels + features + 8 * states + 2 * patches * tower.mlp * size, 4 * features)
    saved = pixels + (tower.layers + 4 * tower.outputs) * states
    peak = max(saved + features + 12 * states + 3 * patches * tower.mlp * size, 4 * features)
    return saved * (patches == tokens * tower.patches), peak  # chunks are recomputed whole


def _tile(job: Job, tokens: int, layer: LayerShape) -> int:
    most = job.tile_tokens or layer_tile_tokens(tokens, job.shape.hidden, layer.mlp, job.device_type)
    count = math.ceil(tokens / most)
    return math.ceil(tokens / count)
