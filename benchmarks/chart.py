"""Draws the peers' step times over dpt's."""

from collections.abc import Mapping, Sequence

from matplotlib import pyplot


def draw(quartiles: Mapping[str, Mapping[str, Sequence[float]]], path: str) -> None:
    """`quartiles` has the three of each peer's ratio, by workload."""
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dpt", "font.size": 9})
    size = (1.8 + 1.5 * len(quartiles), 2.2)
    figure, panels = pyplot.subplots(
        1, len(quartiles), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (workload, peers) in zip(panels[0], quartiles.items(), strict=True):
        spreads = [(median - low, high - median) for low, median, high in peers.values()]
        medians = [median for _, median, _ in peers.values()]
        bars = panel.barh(list(peers), medians, xerr=[*zip(*spreads, strict=True)], color="#8fb4d9")
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="#c0392b", linewidth=1)
        panel.margins(x=0.4)
        panel.set_title(workload)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.supxlabel("Step time over dpt's, which is the red line", fontsize=9)
    figure.savefig(path, metadata={"Date": None})
