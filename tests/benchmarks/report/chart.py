"""Every runtime's result as a bar: a line of panels for each work, a column for each machine."""

from xml.sax.saxutils import escape

from benchmarks.report.standings import PRECISIONS, figure

COLOURS = {
    "greenroom": "#1a7f4b",
    "llama.cpp": "#8a94a3",
    "GenAI": "#c3c9d2",
    "OpenVINO": "#7d9cc4",
    "transformers": "#dcc9a6",
}
PANEL_WIDTH, PANEL_HEIGHT, HEADER = 360, 140, 70
BAR_PITCH, TALLEST_BAR, GROUP_PITCH = 27, 80, 116


def text(x, y, words, size=12, anchor="middle"):
    place = f'x="{x:g}" y="{y:g}" font-size="{size}" text-anchor="{anchor}"'
    return f"<text {place}>{escape(words)}</text>"


def box(x, y, width, height, colour):
    return f'<rect x="{x:g}" y="{y:.1f}" width="{width}" height="{height:.1f}" fill="{colour}"/>'


def panel(left, top, title, by_precision):
    """Each has a scale of its own."""
    [unit] = {standing.unit for standing in by_precision.values()}
    largest = max(max(standing.results.values()) for standing in by_precision.values())
    unit, floor = "seconds: lower is better" if unit == "s" else unit, top + TALLEST_BAR + 32
    yield text(left + PANEL_WIDTH / 2, top + 12, f"{title} ({unit})")
    for precision, standing in by_precision.items():
        middle = left + PANEL_WIDTH / 2 + (PRECISIONS.index(precision) - 1) * GROUP_PITCH
        yield text(middle, floor + 13, precision, size=11)
        for place, (runtime, result) in enumerate(standing.results.items()):
            x = middle + (place - len(standing.results) / 2) * BAR_PITCH
            height = TALLEST_BAR * result / largest
            yield box(x + 1, floor - height, BAR_PITCH - 2, height, COLOURS[runtime])
            yield text(x + BAR_PITCH / 2, round(floor - height - 3), figure(result), size=9)


def draw(standings, machines):
    width, height = PANEL_WIDTH * max(len(machines), 2), HEADER + PANEL_HEIGHT * len(standings)
    shapes = [box(0, 0, width, height, "white")]
    for place, (runtime, colour) in enumerate(COLOURS.items()):
        x = width / 2 + (place - len(COLOURS) / 2) * 110
        shapes += box(x, 10, 12, 12, colour), text(x + 17, 20, runtime, anchor="start")
    for column, machine in enumerate(machines):
        left = width / 2 + (column - len(machines) / 2) * PANEL_WIDTH
        shapes.append(text(left + PANEL_WIDTH / 2, 52, f"{machine.processor}, {machine.isa}", 14))
        for line, (title, by_machine) in enumerate(standings.items()):
            if machine in by_machine:
                shapes += panel(left, HEADER + line * PANEL_HEIGHT, title, by_machine[machine])
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    return "\n".join([f'{opening} font-family="sans-serif">', *shapes, "</svg>\n"])
