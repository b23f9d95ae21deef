import itertools
import shlex

import pytest
from driving import torchconform
from planted.faults import FAULTS
from sample_runs import HOSTILE, cell, hostile_cell, run

from torchconform.reports.analysis.diff import compare
from torchconform.reports.analysis.history import collect
from torchconform.reports.analysis.uses import judge_uses
from torchconform.reports.format.results import CompilerEvent, Counts
from torchconform.reports.render.diff_page import write_diff
from torchconform.reports.render.history_page import write_history
from torchconform.reports.render.page import write_report

BROKEN = "mine:make/linear.bias/float32/cpu/inductor"


def matrix():
    """24 cells, of which mine:make fails two and refuses four."""
    cells = {}
    for subject in ("nf4", "mine:make"):
        for case in ("linear.plain", "linear.bias", "view.flatten"):
            for dtype in ("float32", "bfloat16"):
                for mode in ("eager", "inductor"):
                    outcome = "unsupported" if (subject, case) == ("mine:make", "view.flatten") else "pass"
                    each = cell(outcome, case, subject=subject, dtype=dtype, mode=mode, seconds=len(cells))
                    cells[str(each.id)] = each
    for size, dtype in enumerate(("float32", "bfloat16")):
        each = cells[BROKEN.replace("float32", dtype)]
        each.outcome, each.cause, each.stage, each.graphs = "wrong", "drops the bias", "inductor", 4
        each.rule, each.message, each.traceback, each.note = "Adds a bias.", "8 differ", "In f", "emulated"
        each.recompiles = [CompilerEvent(f"size is not {size}", "mine.py:3")] * 3
        each.graph_breaks = [CompilerEvent("an FSDP hook", "fsdp.py:9", in_control=True)]
        each.plain = Counts(graphs=2, graph_breaks=1, recompiles=0)
    return run(*cells.values(), torch="2.14.0.dev20260102+cpu")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_report(matrix(), tmp_path_factory.mktemp("a réport"))


def visible(page, selector):
    return [" ".join(text.split()) for text in page.locator(f"{selector}:visible").all_inner_texts()]


def copied(page, button):
    button.click()
    page.wait_for_selector("button:text-is('Copied')")
    return page.evaluate("navigator.clipboard.readText()")


def test_the_verdict_the_finding_and_the_totals(visit, report):
    page = visit(report)
    assert visible(page, "h1 span") == ["Failed: 1 finding in 2 cells"]
    assert visible(page, "#findings .title") == ["drops the bias"]
    assert visible(page, "#totals tbody tr") == ["nf4 12 0 0 12", "mine:make 6 2 4 12"]
    assert visible(page, "#slowest tr")[0] == "mine:make/view.flatten/bfloat16/cpu/inductor 23.00 s"
    assert copied(page, page.locator("#findings .copy")) == f"torchconform repro {BROKEN}"


def test_compiler_events_are_grouped_and_set_beside_the_plain_tensor(visit, report):
    page = visit(report)
    assert visible(page, "#recompiles .aside") == ["2 cells · subject 3, plain 0"]
    assert visible(page, "#recompiles .badge") == ["subject's"]
    assert visible(page, "#graph_breaks .aside") == ["2 cells · subject 1, plain 1"]
    assert visible(page, "#graph_breaks .badge") == ["PyTorch's"]


def test_each_filter_narrows_the_matrix_and_the_findings(visit, report):
    page = visit(report)
    for name, value, cells, marks, findings in [
        ("outcome", "wrong", 2, 1, 1),
        ("outcome", "unexpected", 2, 1, 1),
        ("outcome", "unsupported", 4, 2, 0),
        ("subject", "nf4", 12, 6, 0),
        ("mode", "inductor", 12, 6, 1),
        ("dtype", "bfloat16", 12, 12, 1),
    ]:
        page.select_option(f"[name={name}]", value)
        assert page.inner_text("#count") == f"{cells} of 24 cells"
        assert (len(visible(page, "#grid .mark")), len(visible(page, "#findings .entry"))) == (
            marks,
            findings,
        )
        page.select_option(f"[name={name}]", "")
    for words, cells in [("VIEW.", 8), ("differ bfloat16", 1), ("fsdp hook", 2), (BROKEN, 1), ("(", 0)]:
        page.fill("#search", words)
        assert page.inner_text("#count") == f"{cells} of 24 cells"
    page.click("#clear")
    assert page.inner_text("#count") == "24 cells"


def test_the_address_holds_the_filters_and_the_open_cell(visit, report):
    page = visit(report)
    page.select_option("[name=mode]", "inductor")
    page.click("nav >> text=Matrix")
    page.click("#grid .mark.wrong")
    page.reload()
    assert (page.inner_text("#cell-id"), page.inner_text("#count")) == (BROKEN, "12 of 24 cells")
    page.go_back()
    page.wait_for_selector("dialog", state="hidden")
    page.click("#totals a:text-is('4')")
    page.wait_for_selector("#count:text-is('4 of 24 cells')")


def test_a_link_shows_everything_about_a_cell(visit, report):
    page = visit(report, f"#cell={BROKEN}")
    text = page.inner_text("dialog")
    for fact in [
        "Adds a bias.",
        "8 differ",
        "adds Inductor",
        "emulated",
        "In f",
        "mine.py:3",
        "an FSDP hook",
    ]:
        assert fact in text
    assert "4 graphs, 1 graph break, 3 recompiles\nA plain tensor: 2 graphs, 1 graph break, 0 recompiles" in text
    page.fill("dialog input", "2.14.0.dev20260101+cpu")
    assert copied(page, page.locator("dialog .copy").last) == (
        f"torchconform bisect {BROKEN} --good 2.14.0.dev20260101 --bad 2.14.0.dev20260102 --nightly"
    )
    page.click("dialog .mark.pass >> nth=0")
    assert page.inner_text("#cell-id") == BROKEN.replace("inductor", "eager")


def test_an_entry_speaks_only_of_the_cells_that_the_filters_select(visit, report):
    page = visit(report, "#dtype=bfloat16")
    assert visible(page, "#findings .aside") == ["1 cell · from inductor"]
    assert visible(page, "#recompiles .title") == ["size is not 1"]
    assert "/bfloat16/" in copied(page, page.locator("#findings .copy"))


def test_refusals_and_limits_are_listed_by_cause(visit, tmp_path):
    cells = [cell("unsupported", f"a.{index}", cause="no cat" if index else "no add") for index in range(4)]
    page = visit(write_report(run(*cells, cell("torch_limit", cause="no rule")), tmp_path))
    assert visible(page, "#refusals .title") == ["no cat", "no add"]
    assert visible(page, "#limits .title") == ["no rule"]


def test_closing_a_cell_leaves_no_step_for_the_back_button(visit, report):
    page = visit(report)
    for _ in range(3):
        page.click("#grid .mark.wrong")
        page.click("dialog >> text=Close")
        page.wait_for_url(lambda url: "cell=" not in url)
    page.go_back()
    assert page.url == "about:blank"


def test_selecting_text_past_the_panels_edge_keeps_it_open(visit, report):
    page = visit(report, f"#cell={BROKEN}")
    page.hover("#cell-id")
    page.mouse.down()
    page.mouse.move(2, 2)
    page.mouse.up()
    assert page.is_visible("dialog")
    page.mouse.click(2, 2)
    page.wait_for_selector("dialog", state="hidden")


def test_a_search_opens_folded_topics_and_matches_outcomes_and_hints(visit, tmp_path):
    page = visit(write_report(run(cell(), cell("unsupported", "view.t", hint="Share the codes.")), tmp_path))
    page.click("#fold")
    for words in ("unsupported", "share the"):
        page.fill("#search", words)
        assert len(visible(page, "#grid .mark.unsupported")) == len(visible(page, "#grid .mark")) == 1


def test_a_link_to_what_the_run_lacks_says_so(visit, report):
    page = visit(report, "#subject=other&cell=a/b")
    assert page.inner_text("#unknown-cell") == "This run has no cell a/b."
    assert page.inner_text("#count") == "0 of 24 cells"


def test_the_keyboard_alone_reaches_a_cell(visit, report):
    page = visit(report)
    page.keyboard.press("/")
    page.keyboard.type("linear")
    assert page.inner_text("#count") == "16 of 24 cells"
    page.focus("#fold")
    for key in ["Tab", "Tab", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowRight", "Enter"]:
        page.keyboard.press(key)
    assert page.inner_text("#cell-id") == BROKEN
    page.keyboard.press("Escape")
    assert page.locator(":focus").get_attribute("aria-label").startswith("wrong: mine:make, linear.bias")


def test_a_mark_never_hides_a_dtype_that_differs(visit, tmp_path):
    cells = [cell(), cell("error", dtype="float16"), cell("error", dtype="bfloat16", expected=True)]
    marks = visit(write_report(run(*cells), tmp_path)).locator("#grid .mark").all()
    assert [mark.get_attribute("title").split(":")[0] for mark in marks] == ["pass", "error", "known error"]


def test_a_large_run_opens_its_failing_topics_and_keeps_the_rest_in_reach(visit, tmp_path):
    cells = [cell(case=f"big.{index}") for index in range(1600)]
    failures = [cell("wrong", f"small.{index}") for index in range(15)]
    page = visit(write_report(run(*cells, *failures), tmp_path))
    assert (page.locator("#grid .mark").count(), len(visible(page, "#findings .entry"))) == (15, 12)
    page.click("#findings .more")
    assert page.evaluate("document.activeElement.matches('#findings .entry:nth-child(13) summary')")
    page.click("#fold")
    page.locator("#grid tr:last-child button").click()
    assert (page.locator("#grid .mark").count(), len(visible(page, "#findings .entry"))) == (1615, 15)


def test_a_script_takes_the_place_of_the_commands(visit, tmp_path):
    failure = cell("wrong", script="import torch\n\nif True:\n    raise SystemExit(1)\n")
    page = visit(write_report(run(failure), tmp_path), f"#cell={failure.id}")
    assert copied(page, page.locator("dialog .copy")) == failure.script


def test_a_run_without_cells_shows_its_problem(visit, tmp_path):
    page = visit(write_report(run(problems=["torch does not import"]), tmp_path))
    assert visible(page, "h1 span") == ["Failed: 1 problem with the run, no cell ran"]
    assert visible(page, ".problems pre") == ["torch does not import"]


def write(kind, old, new, folder):
    if kind == "report":
        return write_report(new, folder)
    return write_diff(compare(old, new), folder) if kind == "diff" else write_history(collect([old, new]), folder)


@pytest.mark.parametrize("kind", ["report", "diff", "history"])
def test_hostile_text_stays_text(visit, tmp_path, kind):
    new = run(hostile_cell(), torch=HOSTILE, environment={HOSTILE: HOSTILE}, problems=[HOSTILE])
    page = visit(write(kind, run(hostile_cell("pass")), new, tmp_path))
    if kind == "report":
        page.select_option("[name=subject]", HOSTILE)
        page.click("#findings .links a")
        assert page.text_content("#cell-id") == str(hostile_cell().id)
    assert HOSTILE in page.locator("dd pre").all_text_contents()
    assert page.locator("img, [onclick], [onerror]").count() == 0
    assert page.evaluate("window.ran") is None
    commands = page.locator(".command code").all_text_contents()
    assert {shlex.split(command)[2] for command in commands} == {str(hostile_cell().id)}


@pytest.mark.parametrize("kind", ["report", "diff", "history"])
def test_a_page_fits_a_phone_and_follows_the_colour_scheme(visit, tmp_path, kind):
    page = visit(write(kind, run(cell(subject="mine:make", case="linear.bias", mode="inductor")), matrix(), tmp_path))
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.parametrize("kind", ["diff", "history"])
def test_changes_can_be_searched_and_their_bisect_copied(visit, tmp_path, kind):
    old = run(cell(), cell("error", "to.dtype"), torch="2.12.0")
    page = visit(write(kind, old, run(cell("wrong"), cell(case="to.dtype")), tmp_path))
    assert len(visible(page, ".entry")) == 2
    page.fill("#search", "linear")
    page.reload()
    page.evaluate("document.querySelector('.entry').open = true")
    assert len(visible(page, ".entry")) == 1
    assert copied(page, page.locator(".copy").first) == f"torchconform bisect {cell().id} --good 2.12.0 --bad 2.13.0"


def run_with_uses(outcome, text="aten.cat", day=1):
    refusal = {"check": "refusal", "refused_op": text} if outcome == "unsupported" else {}
    cells = [cell(outcome, "ddp.construction", subject=text, essential_to="ddp", essential_cases=1, **refusal)]
    cells += [cell(outcome, f"opinfo.op-{op}", subject=text, **refusal) for op in ("cat", "hstack")]
    cells += [cell("unsupported", "opinfo.op-abs", subject=text, check="refusal", refused_op="aten.abs")]
    return run(*cells, uses=judge_uses(cells), started=f"2027-01-0{day}T00:00:00")


@pytest.mark.parametrize("text", ["aten.cat", HOSTILE])
def test_the_report_opens_with_the_uses_and_ranks_the_missing_handlers(visit, tmp_path, text):
    page = visit(write_report(run_with_uses("unsupported", text), tmp_path))
    assert page.locator("main section").first.get_attribute("id") == "uses"
    assert f"ddp ∅ blocked {text} is refused" in visible(page, "#uses tr")
    assert visible(page, "#handlers .title") == [text, "aten.abs"]
    assert visible(page, "#handlers .aside") == ["1 use · 2 ops · 3 cells", "0 uses · 1 op · 1 cell"]
    page.fill("#search", "aten.abs")
    assert visible(page, "#ops a") == ["abs"]
    page.click("#uses .why a")
    assert page.text_content("#cell-id") == f"{text}/ddp.construction/float32/cpu/eager"
    assert page.evaluate("window.ran") is None


def test_diff_and_history_show_a_use_that_stopped(visit, tmp_path):
    old, new = run_with_uses("pass"), run_with_uses("unsupported", day=2)
    for path in (write_diff(compare(old, new), tmp_path / "diff"), write_history(collect([old, new]), tmp_path / "h")):
        assert "1 use stopped working" in visible(page := visit(path), "h1 span")[0]
        assert visible(page, "#uses .title") == ["ddp in eager"]


def test_a_report_of_many_subjects_opens_with_the_scoreboard(visit, tmp_path):
    outcomes = {HOSTILE: "wrong", "best": "pass", "refuses": "unsupported"}
    cells = [each for subject, outcome in outcomes.items() for each in run_with_uses(outcome, subject).cells]
    page = visit(write_report(run(*cells, uses=judge_uses(cells)), tmp_path))
    assert page.locator("main section").first.get_attribute("id") == "scoreboard"
    assert visible(page, "#scoreboard tbody th")[0] == "best"
    assert visible(page, "#scoreboard td[title] a") == ["66%", "0%", "0%"]
    page.click("#scoreboard .mark.broken")
    assert page.text_content("#cell-id") == f"{HOSTILE}/ddp.construction/float32/cpu/eager"
    assert page.evaluate("window.ran") is None


def test_the_labels_of_a_history_do_not_run_together_on_a_phone(visit, tmp_path):
    runs = [run(cell(), started=f"2027-01-01T14:02:0{second}") for second in range(4)]
    page = visit(write_history(collect(runs, ["a-long-name"] * 4), tmp_path))
    page.set_viewport_size({"width": 360, "height": 700})
    boxes = [label.bounding_box() for label in page.locator(".axis span:visible").all()]
    assert all(left["x"] + left["width"] + 4 <= right["x"] for left, right in itertools.pairwise(boxes))
    assert len(boxes) > 1


def test_the_commands_that_a_page_offers_run(visit, tmp_path):
    FAULTS[0].write(tmp_path)
    call = "lambda x, w, b: F.linear(x, w, bias=b), cell.dense(8, 128), cell.subclass(256, 128), cell.dense(256)"
    own = f"import torch.nn.functional as F\ndef test_it(cell):\n    cell.assert_matches_dense({call})\n"
    (tmp_path / "my cases.py").write_text(own)
    cell_id = f"{FAULTS[0].subject}/my cases.it/float32/cpu/dynamo"
    torchconform("run", f"--cell={cell_id}", "--cases=my cases.py", cwd=tmp_path)
    page = visit(tmp_path / "conformance-report" / "index.html", f"#cell={cell_id}")
    repro, debug, stages, _ = (shlex.split(text)[1:] for text in page.locator("dialog .command code").all_inner_texts())
    assert "assert_close" in torchconform(*repro, cwd=tmp_path).stdout
    assert "WRONG: the result" in torchconform(*debug, cwd=tmp_path).stdout
    assert "First bad stage: `eager`" in torchconform(*stages, cwd=tmp_path).stdout
