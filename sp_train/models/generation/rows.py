"""Which rows a rank decodes.

After the prefill every rank holds a part of every row's keys, so each layer of a step needs a collective. Where the
cache fits, each rank instead gets all keys of a few rows. It then runs those rows alone, and picks their tokens.
"""

import torch
from torch import Tensor

from sp_train.comm.collectives import gather_integers
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import CacheIndex
from sp_train.models.sharding import Inputs, Sharding

HOST_BYTES = 2**30  # the most that a rank's cache may take on a CPU, where the ranks share their memory


def choose_rows(
    sharding: Sharding, cache: ShardedCache, inputs: Inputs, generating: int, new_tokens: int, reads_logits: bool
) -> None:
    """Leaves this rank only the rows that it decodes. The first `generating` of the batch are all that go on.

    `reads_logits` says whether code on this rank needs the logits of rows that it would not decode.
    """
    if not (cache.can_drop_rows and _runs_on_any_rows(sharding, inputs)):
        return
    group, settings = sharding.group, sharding.settings
    # The choice depends on the free memory, and changes the rounding. So a deterministic run does not make it.
    if group.size > 1 and settings.decode_by_rows and not settings.deterministic:
        shares = torch.arange(generating).tensor_split(group.size)
        wanted = {index: [_keys_read(cache, index, rows) for rows in shares] for index in cache.indices.values()}
        rows = len(shares[group.rank])
        counts = {index: len(keys[group.rank]) + rows * new_tokens for index, keys in wanted.items()}
        fits = cache.bytes_for(counts) <= _spare_bytes(sharding.device)
        everyone_fits, anyone_reads = zip(*gather_integers([fits, reads_logits], group), strict=True)
        if all(everyone_fits):
            cache.divide_by_rows(shares, wanted)
            cache.state.gathers_logits = any(anyone_reads)
            return
    if generating < len(cache.state.rows):
        cache.keep_rows(torch.arange(generating))


def _runs_on_any_rows(sharding: Sharding, inputs: Inputs) -> bool:
    """Whether a step on some of the rows is known to give what the whole batch's step gives for them."""
    config = sharding.parts.model.config
    asked = (
        inputs.get(name, getattr(config, name, False)) for name in ("output_hidden_states", "output_router_logits")
    )
    if any(asked) or sharding.drops_out(sharding.parts.decoder):  # the ranks' random states would drift apart
        return False
    return sharding.embeds_own_tokens(inputs) and inputs.get("position_ids") is not None


def _keys_read(cache: ShardedCache, index: CacheIndex, rows: Tensor) -> Tensor:
    keys = torch.cat(index.kept).sort().values
    first_columns = index.first_visible(torch.full_like(rows, cache.state.length))
    return keys[cache.state.key_map.are_read(keys, rows, first_columns)]


def _spare_bytes(device: torch.device) -> int:
    """Half of what is free, which leaves room for the exchange and for the steps themselves."""
    if device.type == "cpu":
        return HOST_BYTES
    module = torch.get_device_module(device)
    return (module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)) // 2
