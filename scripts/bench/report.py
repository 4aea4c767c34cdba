"""The results as Markdown, and as a plot."""

from .contenders import OURS

PLOTTED = ("document", "padded", "tail", "rollouts", "memory")


def markdown(results):
    figures, rows = results["figures"], []
    for figure in figures:
        result = "no peer" if figure["value"] is None else figure["form"].format(figure["value"])
        if len(ratios := figure["details"].get("ratios", ())) > 1:
            result += f", from {min(ratios):.2f} to {max(ratios):.2f}"
        measured = "; ".join(f"{name} {_amount(amount, figure['unit'])}" for name, amount in figure["measured"].items())
        rows.append([figure["label"], result, measured])
    parts = [results["machine"], _table(["Workload", "Result", "Measured"], rows)]

    for figure in figures:
        if counted := figure["details"].get("per layer"):
            rows = [[name, f"{n['collectives']:g}", _amount(n["bytes"], "bytes")] for name, n in counted.items()]
            parts.append(_table(["One layer, forward and backward", "Collectives", "Received by a rank"], rows))
        if figure["key"] != "tail-tiled" and (spent := figure["details"].get("profile")):
            rows = [[name, *(_amount(seconds, "s") for seconds in kinds.values())] for name, kinds in spent.items()]
            parts.append(_table([figure["label"], *spent[OURS]], rows))

    if compared := [figure["details"] for figure in figures if "losses" in figure["details"]]:
        loss, gradient = (max(details[error] for details in compared) for error in ("loss error", "gradient error"))
        parts.append(f"Losses differ by at most {loss:.1e}, and gradients by {gradient:.1e}, in relative terms.")
    parts += [f"**The contenders disagree** in: {figure['label']}." for figure in disagreements(results)]
    for kind in ("absent", "skipped", "failed"):
        parts += [f"{kind.capitalize()}: {name} ({reason})" for name, reason in results[kind].items()]
    return "\n\n".join(parts)


def disagreements(results):
    return [figure for figure in results["figures"] if not figure["details"].get("agree", True)]


def plot(results, path):
    """One panel for each comparison with the peers."""
    from matplotlib.figure import Figure

    shown = [figure for figure in results["figures"] if figure["key"] in PLOTTED]
    if not shown:
        return
    canvas = Figure(figsize=(8, 0.4 + 1.45 * len(shown)), layout="constrained")
    for axes, figure in zip(canvas.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
        names, values = zip(*figure["measured"].items(), strict=True)
        bars = axes.barh(names, values, color=["#1f6feb" if name == OURS else "#b1b8c0" for name in names])
        axes.bar_label(bars, [_amount(value, figure["unit"]) for value in values], padding=4)
        title = figure["label"].partition(", against")[0] + (": time of a step" if figure["unit"] == "s" else "")
        axes.set_title(title, loc="left", fontsize=11)
        axes.set(xlim=(0, 1.15 * max(values)), xticks=[])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.supxlabel(results["machine"].partition(";")[0] + ". Shorter is better.", fontsize=9)
    canvas.savefig(path, dpi=130)


def _amount(value, unit):
    if unit not in ("s", "bytes"):
        return f"{value:,.4g} {unit}"
    if unit == "s":
        return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"
    return f"{value / 2**20:,.1f} MiB" if value >= 2**20 else f"{value / 2**10:.1f} KiB"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
