"""The buffers of sharded attention at their peak, which is in backward. It follows strategies/, tensor by tensor."""

from sp_train.layout.heads import latent_is_smaller, split_heads
from sp_train.layout.placement import Layout
from sp_train.planning.job import FP32, Job
from sp_train.planning.shape import AttentionShape


def saved_operands(job: Job, shape: AttentionShape, layout: Layout, own: int, keeps_output: bool) -> float:
    """The bytes of q, k and v on a rank with `own` tokens, or of Ulysses' copies of those and of the output."""
    pair = shape.dim + shape.value_dim
    if shape.latent and latent_is_smaller(shape.latent, shape.heads, pair, layout):  # it is expanded chunk by chunk
        return own * (shape.heads * shape.dim + shape.latent + shape.outputs * (not keeps_output)) * job.element_size
    view = shape.outputs * bool(shape.latent)  # the values are a view of the latents' whole expansion
    if keeps_output or layout.head_degree == 1:
        return own * (shape.inputs + view) * job.element_size
    chunks = split_heads(shape.heads, shape.kv_heads, layout.head_degree, layout.head_chunks)
    heads = max(sum(len(part.q) + len(part.kv) for part in parts) for parts in zip(*chunks, strict=True))
    return own * (layout.head_degree * heads * pair + view) * job.element_size


def attention_buffers(job: Job, shape: AttentionShape, layout: Layout, own: int, keeps_output: bool) -> float:
    """Bytes beside the saved operands, the output and its gradient. The gradients of q, k and v count."""
    size, degree = job.element_size, layout.head_degree
    chunks = split_heads(shape.heads, shape.kv_heads, degree, layout.head_chunks)
    heads = max(len(part.q) for chunk in chunks for part in chunk)
    kv_heads = max(len(part.kv) for chunk in chunks for part in chunk)
    rows, pair = own * degree, shape.dim + shape.value_dim
    computing = _ring(job, shape, layout, rows, heads, kv_heads)
    if degree == 1 and len(chunks) == 1:
        return computing

    # Ulysses. A KV head that several ranks or chunks read is summed in fp32.
    repeats = sum(len(part.kv) for chunk in chunks for part in chunk) > shape.kv_heads
    totals = own * (shape.heads * shape.dim * size + shape.kv_heads * pair * (FP32 if repeats else size))
    again = (heads + kv_heads) * pair * keeps_output  # q, k, v and the output travel with the output's gradient
    inputs = rows * (heads * shape.value_dim + again) * size * (degree > 1)
    gradients = rows * (heads * shape.dim + kv_heads * pair)
    buffers = 2 * (degree - 1) / degree  # one to send from, and one to receive in
    arriving, returning = buffers * inputs, buffers * gradients * size
    results = gradients * (FP32 if layout.sequence_degree > 1 else size)
    if len(chunks) == 1:
        return max(inputs + max(arriving / 2, computing), arriving, totals + results + returning)
    if not layout.overlap:
        return totals + max(inputs + max(arriving / 2, computing), arriving, results + returning)
    if len(chunks) == 2:  # the first has nothing behind it, and the second nothing ahead
        return max(inputs + computing + max(arriving, totals + returning), totals + arriving + results + returning)
    return totals + inputs + computing + arriving + returning


def _ring(job: Job, shape: AttentionShape, layout: Layout, rows: int, heads: int, kv_heads: int) -> float:
    """For one chunk of heads, on a shard of so many `rows`."""
    size, shards = job.element_size, layout.sequence_degree
    q, kv = heads * shape.dim, kv_heads * (shape.dim + shape.value_dim)

    def kernel(queries: float, keys: float) -> float:
        if job.cpu:
            return (queries * q + keys * kv) * size
        # Flash attention sums dq in fp32, and makes dk and dv for every query head first.
        scratch = queries * q * FP32 * (-(-132 // heads) if job.deterministic else 1)
        scratch += keys * kv * heads / kv_heads * size * (heads > kv_heads)
        return (queries * q + keys * kv) * size + scratch

    if shards == 1:
        return kernel(rows, rows)
    # Each shard is two pieces of the sequence, and a call takes the queries of one.
    sums = rows * (q + kv) * FP32
    if shape.window and shape.window < rows:
        return sums + kernel(rows / 2, rows / 2)
    relays = layout.size > job.per_node > layout.head_degree  # see `choose_route`: gradients then travel in fp32
    if layout.fetch == "ring" or (relays and layout.head_degree > 1):
        return sums + rows * kv * (3 * size + 2 * (FP32 if relays else size)) + kernel(rows / 2, rows)
    fetched = rows * (shards if relays else shards - 1)
    computing = fetched * kv * FP32 * (shards > 2) + kernel(rows / 2, fetched)
    returning = fetched * kv * (2 * FP32 if relays else FP32 + 2 * size)
    return sums + fetched * kv * size + max(computing, returning)
