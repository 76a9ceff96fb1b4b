"""Draws the comparison's chart: RESULTS_AS_JSON CHART."""

import json
import sys
from itertools import groupby

import matplotlib.pyplot as plt

COLOURS = {
    "greenroom": "#1a7f4b",
    "llama.cpp": "#8a94a3",
    "GenAI": "#c3c9d2",
    "OpenVINO": "#7d9cc4",
    "transformers": "#dcc9a6",
}
PANELS_IN_A_LINE = 3

results = json.loads(sys.argv[1])
groups = groupby(results["rows"], lambda row: f"{row['model']}: {row['work']}")
works = [(title, list(rows)) for title, rows in groups]
lines = -(-len(works) // PANELS_IN_A_LINE)
plt.rcParams |= {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "greenroom"}
figure = plt.figure(figsize=(3.6 * PANELS_IN_A_LINE, 0.6 + 2.4 * lines), layout="constrained")
bars = {}
for number, (work, rows) in enumerate(works, start=1):
    panel = figure.add_subplot(lines, PANELS_IN_A_LINE, number)
    for place, row in enumerate(rows):
        for offset, (name, speed) in enumerate(row["speeds"].items()):
            value = 1 / speed if row["unit"] == "s" else speed
            middle = place + (offset - (len(row["speeds"]) - 1) / 2) * 0.23
            bars[name] = panel.bar(middle, value, 0.21, color=COLOURS[name])
            panel.bar_label(bars[name], fmt="%.0f", fontsize=7)
    unit = "seconds: lower is better" if rows[0]["unit"] == "s" else rows[0]["unit"]
    panel.set_title(f"{work}\n{unit}", fontsize=9)
    panel.set_xticks(range(len(rows)), [row["precision"] for row in rows])
    panel.set_yticks([])
    panel.spines[["top", "left", "right"]].set_visible(False)
figure.legend(
    bars.values(),
    bars,
    loc="outside lower center",
    ncols=len(bars),
    frameon=False,
    title=results["machine"],
)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
print("null")
