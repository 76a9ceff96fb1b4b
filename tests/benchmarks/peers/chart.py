"""Draws the comparison's chart: RESULTS_AS_JSON CHART."""

import json
import sys
from itertools import groupby

import matplotlib.pyplot as plt

COLOURS = {
    "greenroom": "#1a7f4b",
    "llama.cpp": "#8a94a3",
    "GenAI": "#c3c9d2",
    "transformers": "#dcc9a6",
}

results = json.loads(sys.argv[1])
works = [(work, list(rows)) for work, rows in groupby(results["rows"], lambda row: row["work"])]
plt.rcParams |= {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "greenroom"}
figure, panels = plt.subplots(
    1, len(works), figsize=(2.5 * len(works), 3), squeeze=False, layout="constrained"
)
bars = {}
for panel, (work, rows) in zip(panels[0], works, strict=True):
    for place, row in enumerate(rows):
        for offset, (name, speed) in enumerate(row["speeds"].items(), start=-1):
            value = 1 / speed if row["unit"] == "s" else speed
            bars[name] = panel.bar(place + offset * 0.29, value, 0.27, color=COLOURS[name])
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
    ncols=4,
    frameon=False,
    title=results["machine"],
)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
print("null")
