"""Which sequences of a planned model are split right now, in its forward and in any recomputation of a part of it.

Checkpointing runs a part of the model again during backward, long after the regions around it have closed, and maybe
after other forwards. Autograd numbers its nodes in the order of their making. So each forward keeps a history by
those numbers, and the node that asks for the recomputation says where in which history it belongs.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sp_train.arguments import ArgumentError
from sp_train.comm.groups import Group
from sp_train.compat.autograd import next_node_number, running_node

REMEMBERED = 1024  # forwards that may wait for their backward


@dataclass(frozen=True)
class SplitSequence:
    name: str
    whole: int  # tokens
    local: int  # tokens on each rank, padding included. No two open sequences differ in `whole` but not in this.
    depth: int  # of the planned model that split it


@dataclass
class Usage:
    """What one call of the outermost planned model has done so far."""

    split: str | None = None  # the name of a sequence that it has split
    attended: bool = False  # whether it has called `attention` inside a region


@dataclass(frozen=True)
class Scope:
    group: Group
    usage: Usage = field(default_factory=Usage)
    depth: int = 0  # how many planned models are running, one inside the other
    sequences: tuple[SplitSequence, ...] = ()

    def lengths(self, name: str, local: int) -> tuple[int, ...]:
        """How many of the `local` tokens of the tensor called `name` are real, on each rank."""
        size = self.group.size
        for sequence in self.sequences:
            if sequence.local == local:
                return tuple(min(max(sequence.whole - rank * local, 0), local) for rank in range(size))
        for sequence in self.sequences:
            if sequence.local * size != sequence.whole:
                raise ArgumentError(
                    f"{name} has {local} tokens, but the plan has split {sequence.name!r} into padded shards of "
                    f"{sequence.local}, so its padding cannot be found. Change a sequence's length outside its region, "
                    "and pass whole tokens as joint= or with kv_sharded=False."
                )
        return (local,) * size


class _Mark(NamedTuple):
    number: int  # of the next autograd node
    module: int | None  # the id of the module that starts here, or None where the scope changes
    with_grad: bool
    scope: Scope | None


@dataclass
class _History:
    start: int
    end: int = 0
    marks: list[_Mark] = field(default_factory=list)

    def scope(self, node: int, module: int | None) -> Scope | None:
        """The scope in which `module` started, in its call nearest to `node`. Without one, the scope at `node`."""
        # Reentrant checkpointing makes its node and then runs without gradients. The other kind runs first.
        calls = [m for m in self.marks if module is not None and m.module == module]
        if calls:
            return min(calls, key=lambda m: (m.with_grad != (m.number <= node), abs(m.number - node))).scope
        return next((m.scope for m in reversed(self.marks) if m.module is None and m.number <= node), None)


class _Tracker:
    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.running = False
        self.recording: _History | None = None
        self.histories: deque[_History] = deque(maxlen=REMEMBERED)
        self.replaying: tuple[_History, int] | None = None

    def mark(self, module: int | None) -> None:
        if self.recording is not None:
            self.recording.marks.append(_Mark(next_node_number(), module, torch.is_grad_enabled(), self.scope))

    def replay(self) -> tuple[_History, int] | None:
        """The history and the place in it, if this is a recomputation of a planned model."""
        running = running_node()
        if running is None:
            self.replaying = None
        elif self.replaying is None:  # else this node is the same, or belongs to a backward nested in it
            node, number = running
            if history := next((h for h in reversed(self.histories) if h.start <= number < h.end), None):
                self.replaying = history, number
                node.register_hook(lambda *_: setattr(self, "replaying", None))
        return self.replaying


_tracker = _Tracker()  # not per thread: an accelerator's backward runs on a thread of its own


@torch.compiler.disable
def current_scope() -> Scope | None:
    """None outside planned models."""
    if _tracker.running:
        return _tracker.scope
    replay = _tracker.replay()
    return replay[0].scope(replay[1], None) if replay else None


@torch.compiler.disable
def set_scope(scope: Scope | None) -> None:
    _tracker.scope = scope
    _tracker.mark(None)


@torch.compiler.disable
def enter(module: object) -> bool:
    """Begins a call of a module at which a recomputation may start. True for the outermost, which must `leave`."""
    outermost = not _tracker.running
    if outermost:
        replay = _tracker.replay()
        _tracker.running, _tracker.scope = True, replay[0].scope(replay[1], id(module)) if replay else None
        _tracker.recording = _History(next_node_number()) if not replay and torch.is_grad_enabled() else None
    _tracker.mark(id(module))
    return outermost


@torch.compiler.disable
def leave() -> None:
    if (history := _tracker.recording) is not None:
        history.end = next_node_number()
        _tracker.histories.append(history)
    _tracker.running, _tracker.scope, _tracker.recording = False, None, None
