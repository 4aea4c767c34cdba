"""Reads from a thread's stack where it is, and what it is doing."""

import site
import sysconfig
import traceback
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from itertools import pairwise
from types import FrameType

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")
_LIBRARIES = (*_STANDARD_LIBRARY, *site.getsitepackages(), site.getusersitepackages())
_PLUMBING = ("torch.", "sp_train.comm.", "sp_train.compat.patching", "sp_train.compat.torch_distributed")


class Activity(Enum):
    """Each has the patterns of the `module:function` frames that show it."""

    MODEL = ("sp_train.models.*", "sp_train.operator.*", "sp_train.strategies.*", "sp_train.megatron.*")
    LOADING = ("torch.utils.data.*",)
    SAVING = ("*:save", "*:save_*", "*:_save*", "*state_dict")
    DEBUGGING = ("bdb:*",)
    LEAVING = ("*:destroy_process_group", "threading:_shutdown")


@dataclass(frozen=True)
class Location:
    place: str = ""  # the innermost line that says something, and the user's own line that led there
    activities: frozenset[Activity] = frozenset()
    callback: str | None = None  # the Trainer callback that is running


def locate(innermost: FrameType) -> Location:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    names = [f"{_module(frame)}:{frame.f_code.co_name}" for frame in frames]
    activities = {kind for kind in Activity for name in names if any(fnmatchcase(name, at) for at in kind.value)}
    callbacks = [
        frame.f_code.co_qualname
        for frame, caller in pairwise(frames)
        if caller.f_code.co_qualname == "CallbackHandler.call_event"
    ]
    telling = next((frame for frame in frames if not _is_plumbing(frame)), innermost)
    own = next((frame for frame in frames if _is_users(frame)), telling)
    lines = [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in (telling, own)]
    return Location(", under ".join(dict.fromkeys(lines)), frozenset(activities), next(iter(callbacks), None))


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_plumbing(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return _module(frame).startswith(_PLUMBING) or (path.startswith(_STANDARD_LIBRARY) and "-packages" not in path)


def _is_users(frame: FrameType) -> bool:
    return not (frame.f_code.co_filename.startswith(_LIBRARIES) or _module(frame).startswith("sp_train."))
