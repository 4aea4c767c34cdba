"""Which divisions of the experts transformers and FSDP2 can make. `plan` and `finetune` both ask here."""

from sp_train.errors import SequenceParallelError
from sp_train.planning.shape import ModelShape


def check_ep_size(shape: ModelShape, ep_size: int, ranks: int) -> None:
    experts = shape.divisible_experts
    if not experts:
        raise SequenceParallelError(
            f"A {shape.config.model_type} model has no experts that transformers can divide. Leave out --ep-size."
        )
    sizes = [size for size in range(2, ranks + 1) if ranks % size == 0 and experts % size == 0]
    if ep_size not in sizes:
        fix = f"Set --ep-size to one of {', '.join(map(str, sizes))}" if sizes else "Leave out --ep-size"
        raise SequenceParallelError(
            f"ep_size={ep_size} must divide both the job's {ranks} rank(s) and a layer's {experts} experts. {fix}."
        )
