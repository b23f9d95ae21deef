"""Short ways to write results by hand."""

from torchconform.reports.format.results import CellResult, CompilerEvent, Counts, Results

HOSTILE = (
    "</script></pre><img src=x onerror='window.ran=1'><script>window.ran=1</script><!--"
    '" onclick="x {{ 7*7 }} ``` @someone $(id) &amp; é'
)


def cell(outcome="pass", case="linear.plain", *, subject="nf4", dtype="float32", mode="eager", **fields):
    return CellResult(subject, case, dtype, "cpu", mode, outcome, **fields)


def run(*cells, torch="2.13.0+cpu", environment=(), **fields):
    return Results({"torch": torch, "python": "3.11.7", **dict(environment)}, list(cells), **fields)


def hostile_cell(outcome="wrong", text=HOSTILE):
    """A cell with the same text in every field that takes any."""
    events = [CompilerEvent(text, text)] if outcome != "pass" else []
    prose = dict.fromkeys(["message", "rule", "hint", "stage", "check", "cause", "traceback", "note", "reason"], text)
    return CellResult(
        text,
        text,
        text,
        text,
        text,
        outcome,
        graph_breaks=events,
        recompiles=events,
        plain=Counts(1, 0, 0),
        **prose,
    )
