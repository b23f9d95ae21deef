import argparse
from pathlib import Path

from torchconform.reports.analysis.uses import judge_uses
from torchconform.reports.errors import UsageError
from torchconform.reports.format.shards import merge, missing
from torchconform.reports.render.page import write_report
from torchconform.reports.render.terminal import summary
from torchconform.reports.storage import distinct_files, load_results, results_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", type=Path, nargs="+", metavar="RESULTS", help="a results.json or its folder; one per shard"
    )
    parser.add_argument("--report", type=Path, required=True, metavar="DIR", help="where to write the report")


def main(arguments: argparse.Namespace) -> int:
    shards = {path: load_results(path) for path in distinct_files(arguments.results)}
    results = merge(shards)
    if any(run.shard for run in shards.values()):
        results.uses = judge_uses(results.cells)
    target = results_file(arguments.report).resolve()
    if missing(shards) and any(path.resolve() == target for path in shards):
        raise UsageError(f"an incomplete merge would replace the shard in {arguments.report}: use another folder")
    page = write_report(results, arguments.report)
    print(f"{summary(results)}\nReport: {page}")
    return int(not results.ok)
