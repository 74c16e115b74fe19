from hypothesis import given
from hypothesis import strategies as st

from tine.history.alignment import opcodes

RUNS = st.lists(st.tuples(st.integers(0, 400), st.integers(1, 400), st.sampled_from([3, 10**6])), max_size=8)
SEQUENCES = RUNS.map(lambda runs: [n % period for start, size, period in runs for n in range(start, start + size)])


def kept(old, new):
    return sum(a1 - a0 for op, a0, a1, _, _ in opcodes(old, new) if op == "equal")


@given(SEQUENCES, SEQUENCES)
def test_the_stretches_cover_both_sides_and_only_equal_ones_are_called_so(old, new):
    stretches = [(op, old[a0:a1], new[b0:b1]) for op, a0, a1, b0, b1 in opcodes(old, new)]
    assert [[item for stretch in stretches for item in stretch[side]] for side in (1, 2)] == [old, new]
    assert all(a == b for op, a, b in stretches if op == "equal")


def test_long_sequences_keep_what_they_have_in_common():
    steps = list(range(10_000))
    assert kept(steps, [-n if n % 2 else n for n in steps]) == 5000
    assert kept(steps, steps[3000:] + steps[:3000]) == 7000
    assert kept(["ask", "tool"] * 5000, ["log", *["ask", "tool"] * 5000, "log"]) > 9900
