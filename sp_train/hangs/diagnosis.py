"""From every rank's report to who waits for whom, and the likely cause. Pure."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from sp_train.compat.torch_distributed import Operation
from sp_train.hangs.stack import Activity, Location

MOST_LINES = 12  # of waiting ranks, and again of the ranks that they wait for
_COLLECTIVE = "Forward, backward and generate need every rank of the group, and under ZeRO-3 or FSDP of the job."


@dataclass(frozen=True)
class RankReport:
    """What one rank says of itself."""

    beat: int = 0  # rises with each report
    working: bool = True  # whether it has lately started a collective, used the CPU or moved to another line
    started: dict[str, int] = field(default_factory=dict)  # the number of each communicator's latest collective
    operations: tuple[Operation, ...] = ()  # unfinished
    location: Location = field(default_factory=Location)
    silent: bool = False  # set by the reader, once the beat has stopped


@dataclass(frozen=True)
class Diagnosis:
    text: str
    stuck: bool  # False while the ranks that are waited for are at work, so that the wait may well end


def diagnose(reports: Sequence[RankReport]) -> Diagnosis | None:
    """None if no rank waits."""
    waits = {rank: found for rank, report in enumerate(reports) if (found := _waits(report, reports))}
    if not waits:
        return None
    awaited = {rank: {peer for _, absent in found for peer in absent} for rank, found in waits.items()}
    late = sorted(set().union(*awaited.values()) - waits.keys())
    cause, stuck = _cause(reports, awaited, late)

    def waiting(rank: int) -> str:
        calls = [
            f"in {call.name} for {_ranks(absent)}" if absent else f"in {call.name}" for call, absent in waits[rank]
        ]
        return f"waiting {', and '.join(calls)}, at {reports[rank].location.place}"

    def doing(rank: int) -> str:
        report = reports[rank]
        state = "not answering" if report.silent else "at work" if report.working else "idle"
        return f"{state}, at {report.location.place}" if report.location.place else state

    return Diagnosis("\n".join([*_lines(waits, waiting), *_lines(late, doing), f"Likely cause: {cause}"]), stuck)


def _waits(report: RankReport, reports: Sequence[RankReport]) -> list[tuple[Operation, list[int]]]:
    """The operations that a rank waits in, each with the ranks that have not joined it."""
    found = [(call, [peer for peer in call.ranks if _is_absent(reports[peer], call)]) for call in report.operations]
    return [(call, absent) for call, absent in found if absent] or [(call, []) for call, _ in found if call.certain]


def _is_absent(peer: RankReport, call: Operation) -> bool:
    if call.number is None:  # whom it waits for is not recorded, but it ends with a rank that waits for nobody
        return not any(theirs.certain for theirs in peer.operations)
    for theirs in peer.operations:
        if (theirs.communicator, theirs.number) == (call.communicator, call.number):
            return theirs.name != call.name
    return peer.started.get(call.communicator, 0) < call.number


def _cause(reports: Sequence[RankReport], awaited: dict[int, set[int]], late: list[int]) -> tuple[str, bool]:
    """The likely cause, and whether the job is stuck."""

    def busy_with(activity: Activity, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if activity in reports[rank].location.activities]

    def alone_in(activity: Activity) -> list[int]:
        """The waiting ranks that do this, while none of those that they wait for does."""
        return [
            rank for rank in busy_with(activity, awaited) if awaited[rank] and not busy_with(activity, awaited[rank])
        ]

    if silent := [rank for rank in late if reports[rank].silent]:
        return f"the process of {_ranks(silent)} has ended, is frozen, or is in a call that holds the GIL.", True
    idle = [rank for rank in late if not reports[rank].working]
    if late and not idle:
        return f"long work on {_ranks(late)}. If it is meant to take this long, set timeout above it.", False

    for rank in busy_with(Activity.MODEL, awaited):
        callback = reports[rank].location.callback
        if callback and any(reports[peer].location.callback != callback for peer in awaited[rank]):
            callers = [peer for peer in awaited if reports[peer].location.callback == callback]
            return f"the callback {callback} runs the model on {_ranks(callers)} alone. {_COLLECTIVE}", True
    if loading := busy_with(Activity.LOADING, idle):
        return f"the data loader is stuck on {_ranks(loading)}. Look for a slow file system or a dead worker.", True
    if debugging := busy_with(Activity.DEBUGGING, idle):
        return f"a debugger has stopped {_ranks(debugging)}.", True
    if leaving := busy_with(Activity.LEAVING, idle):
        return f"the program has ended early on {_ranks(leaving)}, after an error or with fewer batches.", True
    if idle:
        return f"a lock, a file, a server or a sleep holds up {_ranks(idle)}, at the line above.", True

    if saving := alone_in(Activity.SAVING):
        return f"the model is saved on {_ranks(saving)} alone. Under ZeRO and FSDP, every rank must call save.", True
    if running := alone_in(Activity.MODEL):
        hint = "Look for a call under `if rank == 0`, or for ranks with more batches than others."
        return f"the model runs on {_ranks(running)} alone. {_COLLECTIVE} {hint}", True
    if any(awaited.values()):
        return "the ranks have made different calls. Look for a branch or a loop that differs between them.", True
    stuck = not any(reports[rank].working for rank in awaited)
    return "no rank is missing, so the network or a device is slow or down. `sp-train doctor` checks both.", stuck


def _lines(ranks: Iterable[int], describe: Callable[[int], str]) -> list[str]:
    """One line for all the ranks of which the same is said. The rarest come first, since they tell the most."""
    alike = defaultdict(list)
    for rank in ranks:
        alike[describe(rank)].append(rank)
    lines = [f"  {_ranks(same)}: {text}" for text, same in sorted(alike.items(), key=lambda item: len(item[1]))]
    return lines if len(lines) <= MOST_LINES else [*lines[:MOST_LINES], f"  and {len(lines) - MOST_LINES} more"]


def _ranks(ranks: Collection[int]) -> str:
    """As in "rank 3" and "ranks 0-2, 5"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"
