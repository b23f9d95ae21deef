import pytest

from torchconform.plan import expectations
from torchconform.plan.accept import accept
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellId, CellResult

# Format 1. Every later version must read this.
KNOWN = """\
# Our known failures.
format = 1

# Waiting for the upstream fix.
[[known]]
cells = "m:f/linear.*"  # every mode
outcome = "wrong"
message = "* of 2048 values differ [all]"
reason = "the bias is dropped"
torch = ">=2.12,<2.14"

# About views.
[[known]]
cells = [
    "m:f/view.t/float32/cpu/eager",  # first
    "m:f/view.t/float32/cpu/dynamo",
]
outcome = "error"
reason = "no transpose, see bug #12"

# The last word.
"""
BIAS, MESSAGE = "m:f/linear.bias/float32/cpu/eager", "the result: 2000 of 2048 values differ [all] by 3"


def cell(name, outcome, message=""):
    return CellResult(*CellId.parse(name), outcome, message=message)


def is_unexpected(result, text=KNOWN, torch="2.13.0+cpu"):
    expectations.mark(result, expectations.parse(text, "known.toml"), torch)
    return result.unexpected


@pytest.mark.parametrize(
    ("result", "unexpected"),
    [
        (cell(BIAS, "wrong", MESSAGE), False),
        (cell(BIAS, "wrong", "another message"), True),
        (cell(BIAS, "error", MESSAGE), True),
        (cell(BIAS, "pass"), True),
        (cell(BIAS, "unsupported"), True),
        (cell(BIAS, "not_run"), False),
        (cell("m:f/to.dtype/float32/cpu/eager", "wrong", MESSAGE), True),
    ],
)
def test_is_strict(result, unexpected):
    assert is_unexpected(result) == unexpected


@pytest.mark.parametrize(
    ("torch", "applies"), [("2.12.0.dev20260101+cpu", True), ("2.14.0.dev20260601", False), ("2.11.0", False)]
)
def test_a_nightly_counts_as_its_release(torch, applies):
    assert is_unexpected(cell(BIAS, "wrong", MESSAGE), torch=torch) != applies


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('outcome = "error"', 'outcom = "error"', "line 13: unknown key 'outcom'; use outcome"),
        ('"error"', '"pass"', "line 13: outcome 'pass'"),
        ('"error"', "error", "line 18"),
        ('reason = "the bias is dropped"', "", "line 5: reason is missing"),
        ('">=2.12,<2.14"', '"2.12"', "line 5: torch '2.12'"),
        ('">=2.12,<2.14"', "2.12", "line 5: torch must be text"),
        ("m:f/linear.*", "linear.bias", "line 5: 'linear.bias' matches no"),
        ("format = 1", "format = 2", "format 2"),
        ("[[known]]", "[[xfail]]", "unknown key 'xfail'"),
    ],
)
def test_a_mistake_is_named(old, new, says):
    with pytest.raises(UsageError, match=says):
        expectations.parse(KNOWN.replace(old, new), "known.toml")


def accepted(tmp_path, cells, content=KNOWN):
    path = tmp_path / "known.toml"
    path.write_bytes(content.encode())
    accept(path, cells, "2.13.0")
    text = path.read_bytes().decode()
    assert not any(is_unexpected(result, text.removeprefix("\ufeff")) for result in cells)
    return text


def comments(text):
    return [line.partition("# ")[2] for line in text.splitlines() if "# " in line]


def test_accept_changes_nothing_that_agrees(tmp_path):
    assert accepted(tmp_path, [cell(BIAS, "wrong", MESSAGE)]) == KNOWN


def test_accept_appends_a_new_failure_whatever_its_text(tmp_path):
    text = accepted(tmp_path, [cell("m:f/to.dtype/float32/cpu/eager", "error", 'Error: "[[known]]" \\ 17 é\nmore')])
    assert text.startswith(KNOWN)


def test_accept_narrows_a_pattern_and_keeps_what_did_not_run(tmp_path):
    text = accepted(tmp_path, [cell(BIAS, "pass")])
    text = accepted(tmp_path, [cell(BIAS.replace("eager", "dynamo"), "error", "new")], text)
    assert not is_unexpected(cell(BIAS, "pass"), text)
    assert not is_unexpected(cell(BIAS.replace("eager", "inductor"), "wrong", MESSAGE), text)
    assert comments(text) == comments(KNOWN)


@pytest.mark.parametrize("modes", [["eager"], ["eager", "dynamo"]])
def test_accept_removes_fixed_cells_and_keeps_every_comment(tmp_path, modes):
    text = accepted(tmp_path, [cell(f"m:f/view.t/float32/cpu/{mode}", "pass") for mode in modes])
    assert sorted(comments(text)) == sorted(comments(KNOWN))
    assert ("no transpose" in text) == (len(modes) == 1)


def test_a_file_from_windows_reads_alike_and_keeps_its_line_ends(tmp_path):
    text = accepted(tmp_path, [cell(BIAS, "pass")], "\ufeff" + KNOWN.replace("\n", "\r\n"))
    assert text.startswith("\ufeff")
    assert text.count("\n") == text.count("\r\n") > KNOWN.count("\n")


def test_spaces_copied_from_a_page_match():
    assert not is_unexpected(cell(BIAS, "wrong", MESSAGE), KNOWN.replace("values differ", "values\xa0differ"))


def test_utf16_gets_one_line(tmp_path):
    (tmp_path / "known.toml").write_text(KNOWN, encoding="utf-16")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        expectations.read_text(tmp_path / "known.toml")


@pytest.mark.parametrize("cells", [f'"{BIAS}"', '"m:f/linear.*"', f'["{BIAS}", "m:f/a.b/float32/cpu/eager"]'])
def test_accept_leaves_what_an_entry_says_of_other_releases(tmp_path, cells):
    text = accepted(tmp_path, [cell(BIAS, "pass")], KNOWN.replace('"m:f/linear.*"', cells))
    assert not is_unexpected(cell(BIAS, "wrong", MESSAGE), text, torch="2.12.1")
    assert is_unexpected(cell(BIAS, "wrong", MESSAGE), text, torch="2.14.0")
    assert comments(text) == comments(KNOWN)


def test_accept_removes_an_entry_for_just_this_release(tmp_path):
    known = KNOWN.replace('"m:f/linear.*"', f'"{BIAS}"').replace(">=2.12,<2.14", "==2.13.0")
    assert "the bias is dropped" not in accepted(tmp_path, [cell(BIAS, "pass")], known)


def test_accept_keeps_the_users_reason_for_a_failure_that_has_changed(tmp_path):
    cells = [cell(f"m:f/view.t/float32/cpu/{mode}", "wrong", "other words") for mode in ("eager", "dynamo")]
    accepted(tmp_path, cells)
    assert [result.reason for result in cells] == ["no transpose, see bug #12"] * 2


def test_accept_keeps_a_comment_that_begins_like_another(tmp_path):
    known = KNOWN.replace("# first", "# see 12").replace('dynamo",', 'dynamo",  # see 123')
    text = accepted(tmp_path, [cell("m:f/view.t/float32/cpu/eager", "pass")], known)
    assert sorted(comments(text)) == sorted(comments(known))


def test_accept_ends_a_long_message_at_a_word(tmp_path):
    words = "the result differs by 0.25 and " * 4
    text = accepted(tmp_path, [cell("m:f/to.dtype/float32/cpu/eager", "wrong", words + "that is allowed")])
    assert expectations.parse(text, "known.toml")[-1].message == "the result differs by * and " * 3 + "the result"


def test_accept_writes_through_a_link_and_keeps_the_mode(tmp_path):
    target = tmp_path / "shared.toml"
    target.touch(0o640)
    (tmp_path / "known.toml").symlink_to(target)
    assert accepted(tmp_path, [cell(BIAS, "pass")]) == target.read_text() != KNOWN
    assert (tmp_path / "known.toml").is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640


def test_accept_takes_a_reason_whose_last_line_looks_like_a_comment(tmp_path):
    known = KNOWN.replace('"no transpose, see bug #12"', '"""Tracked in\n#12"""')
    assert "Tracked in\n#12" in accepted(tmp_path, [cell("m:f/view.t/float32/cpu/eager", "pass")], known)


def test_accept_keeps_the_releases_of_a_failure_that_has_changed(tmp_path):
    text = accepted(tmp_path, [cell(BIAS, "error", "other words")])
    assert is_unexpected(cell(BIAS, "error", "other words"), text, torch="2.14.0")


def test_accept_takes_a_case_with_a_space_in_its_name(tmp_path):
    assert "two words" in accepted(tmp_path, [cell("m:f/mine.it-two words/float32/cpu/eager", "wrong", "no")])
