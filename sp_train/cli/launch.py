"""How a command that runs on every rank of a job starts and ends."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from sp_train.errors import SequenceParallelError
from sp_train.hangs.watchdog import HangError


def run_job(command: str, work: Callable[[], int]) -> int:
    """Returns the exit code that `work` gives. If that fails on one rank, no other rank is left waiting."""
    # DeepSpeed and Accelerate call collectives by their older names, which is nothing that a user can mend.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # The Trainer accumulates by itself, and Accelerate warns of that in every run.
    logging.getLogger("accelerate.accelerator").addFilter(lambda record: "steps mismatch" not in str(record.msg))
    try:
        code = work()
    except HangError as error:
        _die(f"sp-train {command}: {error}\n")
    except SequenceParallelError:
        raise  # every rank has it, and all leave together
    except Exception:
        _die(f"Rank {os.environ.get('RANK', 0)} failed. {traceback.format_exc()}")
    dist.barrier()  # launchers kill the rest when one rank exits with a code, and rank 0 has the last word
    dist.destroy_process_group()
    return code


def _die(message: str) -> NoReturn:
    """The other ranks may be inside a collective, where an orderly shutdown would wait for them. A death wakes them."""
    sys.stdout.flush()
    sys.stderr.write(message)  # in one piece
    sys.stderr.flush()
    os._exit(1)
