import pytest

from greenroom.kernels.cpu.trials import RUNS_BETWEEN_TRIALS, TRIAL_RUNS, FasterWay


class Machine:
    def __init__(self, faster):
        self.faster, self.now, self.taken, self.stall = faster, 0, [], 0
        self.step = FasterWay(self.run, lambda: self.now)

    def run(self, way):
        self.taken.append(way)
        self.now += (2 if way == self.faster else 3) + self.stall
        self.stall = 0

    def ways_in(self, steps):
        self.taken.clear()
        for _ in range(steps):
            self.step()
        assert len(self.taken) == steps
        return set(self.taken)


@pytest.mark.parametrize("faster", [False, True])
@pytest.mark.parametrize("stalled", [0, 1])
def test_one_stall_does_not_decide_a_trial(faster, stalled):
    machine = Machine(faster)
    machine.ways_in(stalled)
    machine.stall = 1000
    assert machine.ways_in(TRIAL_RUNS - stalled) == {False, True}
    assert machine.ways_in(RUNS_BETWEEN_TRIALS) == {faster}


def test_a_later_trial_corrects_an_earlier_one():
    machine = Machine(faster=True)
    machine.ways_in(TRIAL_RUNS + RUNS_BETWEEN_TRIALS)
    machine.faster = False
    machine.ways_in(TRIAL_RUNS)
    assert machine.ways_in(RUNS_BETWEEN_TRIALS) == {False}
