from contextlib import ExitStack


def install(undo: ExitStack) -> None:
    pass
