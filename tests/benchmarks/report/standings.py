"""How greenroom stands against the fastest of its peers, at each piece of work."""

from dataclasses import dataclass

PRECISIONS = ("auto", "int8", "int4")


@dataclass(frozen=True)
class Standing:
    results: dict[str, float]  # by runtime
    unit: str  # tokens/s, or s
    of_ceiling: float

    def speed(self, runtime):
        return 1 / self.results[runtime] if self.unit == "s" else self.results[runtime]

    @property
    def rival(self):
        return max((name for name in self.results if name != "greenroom"), key=self.speed)

    @property
    def lead(self):
        return self.speed("greenroom") / self.speed(self.rival)


def standings(rows_by_machine):
    """By piece of work, then by machine, then by precision."""
    found = {}
    for machine, rows in rows_by_machine.items():
        for row in rows:
            own = found.setdefault(f"{row['model']}, {row['work']}", {}).setdefault(machine, {})
            own[row["precision"]] = Standing(row["results"], row["unit"], row["of_ceiling"])
    return found


def figure(number):
    """With no more digits than a noisy machine deserves."""
    return f"{number:,.{(number < 100) + (number < 1)}f}"
