"""The activations that the busiest rank holds at the peak of a step, counted tensor by tensor.

A step peaks in one of four places: in the loss, in the last layer's MLP or attention as backward begins, or in the
vision tower as it ends. The first three come on top of what every layer has saved.
"""

from dataclasses import dataclass

from sp_train.layout.heads import split_heads
from sp_train.layout.placement import Layout
from sp_train.memory.tiles import tile_tokens
from sp_train.planning.job import Job
from sp_train.planning.shape import AttentionShape, LayerShape

FP32 = 4
MIXER_VALUES, MIXER_SUMS = 10, 16


@dataclass(frozen=True)
class Activations:
    saved: float  # from forward to backward: checkpoints, attention outputs and what the tower keeps
    working: float  # the most that any one part of the step adds
    offloaded: float

    @property
    def peak(self) -> float:
        return self.saved + self.working


def activations(job: Job, layout: Layout, tokens: int, offload: bool = False) -> Activations:
    shape, size = job.shape, job.element_size
    own = -(-tokens // layout.size)
    states = own * shape.hidden * size
    each = [states + _kept(job, layer, own) for layer in shape.layers]
    offloaded = sum(each[:-1]) if offload else 0  # one layer's are back while it is recomputed
    rotary = sum(2 * own * attention.dim * size for attention in shape.attentions)
    tower_saved, tower_peak = _tower(job, tokens * job.media_share / (layout.size if shape.adapter.media else 1))

    in_layers = max(_layer(job, layer, layout, own) for layer in shape.kinds)
    in_loss = _loss(job, own, own if shape.adapter.lean else tokens)  # or else the last norm runs on all tokens
    saved = sum(each) - offloaded + rotary + tower_saved
    return Activations(saved, max(in_loss, in_layers, tower_peak - saved), offloaded)


def _kept(job: Job, layer: LayerShape, own: int) -> float:
    """Attention's output and log-sum-exp."""
    attention = layer.attention
    return own * attention.heads * (attention.value_dim * job.element_size + FP32) if attention else 0


def _layer(job: Job, layer: LayerShape, layout: Layout, own: int) -> float:
    size, hidden = job.element_size, job.shape.hidden
    states = own * hidden * size
    held = _norm(job, own, hidden) - (size == FP32) * states  # in fp32, its input is the checkpoint
    held += own * layer.mixer * (MIXER_VALUES * size + MIXER_SUMS * FP32)
    attending = 0.0
    if attention := layer.attention:
        keys = attention.kv_heads * (attention.dim + attention.value_dim)
        held += own * (attention.heads * attention.dim + keys) * size
        held += _norm(job, own, attention.normed)
        if not attention.latent:  # rotation does not save its input, as a projection does
            held -= own * attention.normed * size
        attending = _attention(job, attention, layout, own)
    return held + states + max(attending, (layer.norms - 1) * _norm(job, own, hidden) + _mlp(job, layer, own))


def _norm(job: Job, tokens: float, width: int) -> float:
    """What a norm keeps for backward: its input in fp32, then for the weights' sake its result, unscaled and scaled."""
    return tokens * width * (FP32 + job.element_size * (1 if job.lora_rank else 2))


def _tile(job: Job, tokens: int, width: int) -> int:
    count = -(-tokens // tile_tokens(width, "cpu" if job.cpu else "cuda"))
    return -(-tokens // count)


def _loss(job: Job, own: int, normed: int) -> float:
    shape = job.shape
    tile = _tile(job, own, shape.vocabulary) if shape.adapter.tiled_loss else normed
    logits, weights = tile * shape.vocabulary * FP32, 0 if job.lora_rank else shape.vocabulary * shape.hidden
    norm = _norm(job, normed, shape.hidden)
    # Log-probabilities, their gradient and that of the logits; then only the last, and the tile's weight gradient.
    in_tile = max(3 * logits, logits + weights * job.element_size) + weights * FP32 * (tile < own)
    in_head = norm + own * shape.hidden * job.element_size + in_tile
    return max(in_head, 7 * normed * shape.hidden * FP32)  # or the norm's backward, which follows


def _mlp(job: Job, layer: LayerShape, own: int) -> float:
    shape, size = job.shape, job.element_size
    if layer.experts_per_token:  # not tiled, and each token is copied to its experts and back
        return own * (6 * layer.mlp + 3 * layer.experts_per_token * shape.hidden) * size
    tile, weights = _tile(job, own, 6 * layer.mlp), 0 if job.lora_rank else 3 * shape.hidden * layer.mlp
    in_tiles = (tile * (6 * layer.mlp + shape.hidden) + weights) * size
    if tile < own:  # the input's gradient is put together, and the weights' are summed in fp32
        in_tiles += own * shape.hidden * size + weights * FP32
    return max(in_tiles, 3 * own * shape.hidden * FP32)  # or the norm's backward, which follows


def _attention(job: Job, shape: AttentionShape, layout: Layout, own: int) -> float:
    """The output's gradient, and what trading, fetching and the kernel need for one chunk of heads."""
    size, dim = job.element_size, (shape.dim + shape.value_dim) / 2
    degree, shards = layout.head_degree, layout.sequence_degree
    chunks = split_heads(shape.heads, shape.kv_heads, degree, layout.head_chunks)
    q = max(len(heads.q) for chunk in chunks for heads in chunk) * dim
    kv = 2 * max(len(heads.kv) for chunk in chunks for heads in chunk) * dim
    rows, leaving = own * degree, (degree - 1) / degree

    traded = rows * (3 * q + kv) * size * (degree > 1)  # q, k, v, the output and its gradient
    in_flight = 2 * leaving * traded  # the buffers that send and receive them
    gradients = rows * (q + kv) * FP32
    # The CPU kernel makes each part's gradients anew. Flash attention makes dk and dv for every query head first.
    kernel = rows * (kv + q) * size if job.cpu else rows * 3 * q * size
    homecoming = own * dim * (shape.heads * size + 2 * shape.kv_heads * FP32) * (degree > 1 or len(chunks) > 1)
    returning = 2 * leaving * rows * (q + kv) * size

    fetched = rows * (shards - 1 if layout.fetch == "allgather" else min(shards - 1, 1))
    # Beside the keys and their gradients, a ring has the next keys on their way in, and the last gradients out.
    buffers = 4 if layout.fetch == "ring" and shards > 2 else 3
    fetching = fetched * kv * (buffers * size + FP32) + rows * q * FP32 * (shards > 1)

    computing = traded + gradients + kernel + fetching
    if len(chunks) > 1:
        peak = homecoming + returning + in_flight + max(computing, 2 * traded + gradients)
    else:
        peak = max(traded + in_flight, computing, traded + gradients + homecoming + returning)
    return own * shape.heads * shape.dim * size + peak


def _tower(job: Job, tokens: float) -> tuple[float, float]:
    """What the tower holds for backward, and at its own peak, for this many visual tokens."""
    tower, size = job.shape.tower, job.element_size
    if tower is None:
        return 0.0, 0.0
    patches = tokens * tower.patches
    pixels, states = patches * tower.pixels * size, patches * tower.hidden * size
    features = tower.outputs * tokens * job.shape.hidden * size
    if not job.trains_tower:
        return 0.0, pixels + features + 8 * states + 2 * patches * tower.mlp * size
    saved = pixels + (tower.layers + 4 * tower.outputs) * states
    return saved, saved + features + 12 * states + 3 * patches * tower.mlp * size
