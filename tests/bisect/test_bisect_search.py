import math
from contextlib import contextmanager
from pathlib import Path

import pytest
from bisect_fixtures import result
from hypothesis import given, settings
from hypothesis import strategies as st

from torchconform.bisect.observation import Observation, Symptom
from torchconform.bisect.search import Search, narrow_list
from torchconform.bisect.summary import conclusion
from torchconform.builds.environment import Unusable
from torchconform.reports.errors import UsageError

PASS, WRONG, ERROR = result(), result("wrong", "values"), result("error", "raised KeyError")


class Listed:
    """Candidate "0" is the good end. An entry is a result, an exception, or a list to give in turn."""

    slow_to_prepare = False
    hint = ""

    def __init__(self, entries):
        self.entries, self.runs = entries, []
        self.good, self.bad = "0", str(len(entries) - 1)

    def describe(self, name):
        return f"build {name}"

    @contextmanager
    def prepare(self, name):
        yield name

    def narrow(self, judge):
        return narrow_list([str(number) for number in range(len(self.entries))], False, judge)

    def observe(self, name):
        self.runs.append(name)
        entry = self.entries[int(name)]
        entry = entry.pop(0) if isinstance(entry, list) else entry
        if isinstance(entry, BaseException):
            raise entry
        return Observation(entry)

    def search(self):
        return Search(self, self.observe, Path())


@pytest.mark.parametrize("is_fix", [False, True])
def test_every_position_is_found_within_the_bound(is_fix):
    for count in range(2, 70):
        for change in range(1, count):
            tried = []

            def judge(name, remaining, change=change, tried=tried):
                tried.append(name)
                return "bad" if (name >= change) != is_fix else "good"

            answer = narrow_list(range(count), is_fix, judge)
            assert (answer.before, answer.suspects) == (change - 1, [change])
            assert len(tried) <= math.ceil(math.log2(count))


def test_the_whole_search_keeps_the_bound():
    candidates = Listed([PASS] * 21 + [WRONG] * 43)
    assert candidates.search().run().suspects == ["21"]
    assert len(set(candidates.runs)) == math.ceil(math.log2(64)) + 2


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.booleans(), max_size=40), st.data())
def test_skips_leave_the_smallest_range_that_holds_the_change(skips, data):
    skips = [False, *skips, False]
    change = data.draw(st.integers(1, len(skips) - 1))
    answer = narrow_list(
        range(len(skips)),
        False,
        lambda name, _: "can't tell" if skips[name] else "bad" if name >= change else "good",
    )
    assert change in answer.suspects
    assert [skips[name] for name in answer.suspects] == [True] * (len(answer.suspects) - 1) + [False]
    assert answer.before == answer.suspects[0] - 1
    assert not skips[answer.before]


def test_another_failure_or_a_failed_install_is_never_bad():
    search = Listed([PASS, PASS, ERROR, Unusable("did not install"), result("wrong", "shape"), WRONG, WRONG]).search()
    answer = search.run()
    assert (answer.before, answer.suspects) == ("1", ["2", "3", "4", "5"])
    assert conclusion(search, answer).startswith("First bad is one of these 4")


@pytest.mark.parametrize(
    ("good", "bad", "candidate", "verdict"),
    [
        (PASS, WRONG, result("unsupported"), "can't tell"),
        (PASS, WRONG, result("torch_limit", "values"), "can't tell"),
        (PASS, WRONG, result("wrong", "values", flaky=True), "can't tell"),
        (PASS, result("torch_limit", "values"), result("torch_limit", "values"), "bad"),
        (PASS, result("torch_limit", "values"), result("torch_limit", "graph break"), "can't tell"),
        (result("unsupported"), WRONG, PASS, "good"),
        (result(breaks=1), result(breaks=3), result(breaks=3), "bad"),
        (result(breaks=1), result(breaks=3), result(breaks=2), "can't tell"),
        (result(breaks=1), result(breaks=3), PASS, "good"),
        (PASS, result(recompiles=1), result(recompiles=1), "bad"),
        (PASS, result(recompiles=1), result("error", "raised KeyError", recompiles=1), "can't tell"),
        (WRONG, result("wrong", "values", breaks=1), WRONG, "good"),
    ],
)
def test_verdicts(good, bad, candidate, verdict):
    assert Symptom.between(good, bad).judge(candidate) == verdict


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([PASS, PASS], "do not differ: both give pass"),
        ([WRONG, WRONG], r"do not differ: both give wrong \(values\)"),
        ([WRONG, PASS], "swap --good and --bad"),
        ([ERROR, WRONG], "choose a good end that passes"),
        ([PASS, [WRONG, PASS]], r"flaky.*build 1 gave wrong \(values\), and then pass"),
        ([[PASS, WRONG], WRONG], "flaky.*build 0"),
        ([PASS, [WRONG, PASS], WRONG], "flaky.*build 1"),
        ([PASS, Unusable("did not install: no wheel")], "the bad end, build 1, did not install: no wheel"),
    ],
)
def test_a_search_that_cannot_be_trusted_stops(entries, message):
    with pytest.raises(UsageError, match=message):
        Listed(entries).search().run()


def test_an_interrupted_search_goes_on_and_repeats_only_the_answer():
    first = Listed([PASS] * 2 + [KeyboardInterrupt()] + [WRONG] * 6)
    with pytest.raises(KeyboardInterrupt):
        first.search().run()
    assert first.runs == ["8", "8", "0", "0", "4", "2"]
    second = Listed([PASS] * 3 + [WRONG] * 6)
    assert second.search().run().suspects == ["3"]
    assert second.runs == ["2", "3", "2", "3"]


def test_verdicts_from_before_an_edit_give_no_false_answer():
    with pytest.raises(KeyboardInterrupt):
        Listed([PASS] * 2 + [KeyboardInterrupt()] + [WRONG] * 6).search().run()
    with pytest.raises(UsageError, match="its code changed"):
        Listed([PASS] * 7 + [WRONG] * 2).search().run()
