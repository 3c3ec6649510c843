"""Times canter beside its peers, and prints Markdown tables."""

import argparse
import json
import shlex
import sys
from contextlib import closing
from dataclasses import replace
from datetime import date
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from random import randrange
from time import perf_counter

from benchmarks import machine, report
from benchmarks.cases import LIBRARIES, Case, Options, Table
from benchmarks.processes import Pool
from benchmarks.race import Race
from benchmarks.scores import Record, score_case, score_table

# Each of these modules has a function `tables(options)`.
SECTIONS = {
    "train": "benchmarks.sections.train",
    "layers": "benchmarks.sections.layers",
    "sweep": "benchmarks.sections.sweep",
    "predict": "benchmarks.sections.predict",
    "calls": "benchmarks.sections.calls",
    "activators": "benchmarks.sections.activators",
    "estimators": "benchmarks.sections.estimators",
    "memory": "benchmarks.sections.memory",
    "mpi": "benchmarks.mpi",
}


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


def gigaflops(text: str) -> float:
    return float(text) * 1e9


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="section", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--only", type=names, default=("*",), help="cases, by name or pattern: tiny,'vgg*'")
    add("--contenders", type=names, default=tuple(LIBRARIES), help=",".join(LIBRARIES))
    add("--json", type=Path, help="write the results here; the file's other sections stay")
    add("--quick", action="store_true", help="fewer rounds, and no torch.compile")
    add("--dtype", choices=("float32", "float64"), default="float32")
    add("--seed", type=int, default=randrange(10_000), help="of the sweep (default: a new one)")
    add("--peak", type=gigaflops, help="the machine's peak in GFLOP/s, to show canter's share")
    arguments = parser.parse_args()
    for given, known in ((arguments.sections, SECTIONS), (arguments.contenders, LIBRARIES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    return arguments


def chosen_cases(table: Table, arguments: argparse.Namespace) -> list[Case]:
    return [
        replace(case, entries=entries)
        for case in table.cases
        if any(fnmatchcase(case.name, pattern) for pattern in arguments.only)
        if (entries := [entry for entry in case.entries if entry.library in arguments.contenders])
    ]


def run_section(name: str, pool: Pool, arguments: argparse.Namespace) -> list[Record]:
    options = Options(arguments.contenders, arguments.dtype, arguments.seed, arguments.quick)
    scored = []
    for table in import_module(SECTIONS[name]).tables(options):
        rows = []
        for case in chosen_cases(table, arguments):
            show_status(f"{name}: {case.name}")
            results = Race(table, case, pool, options.quick).run()
            rows.append(score_case(table, case, results, arguments.peak))
        if rows:
            show_status("")
            scored.append(score_table(table, rows, arguments.peak))
            print(report.markdown(scored[-1]), end="", flush=True)
    return scored


def show_status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def store(path: Path, section: str, tables: list[Record]) -> None:
    """Each section keeps its own origin, since a file may gather several runs."""
    results = json.loads(path.read_text()) if path.exists() else {}
    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    origin = {"command": command, "date": str(date.today()), **machine.describe()}
    results[section] = origin | {"tables": tables}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> int:
    """Fails if a column has no valid reading. A missed goal is a result, not a failure."""
    arguments, start, tables = parse_arguments(), perf_counter(), []
    suffix = "" if arguments.dtype == "float32" else f"-{arguments.dtype}"
    with closing(Pool()) as pool:
        for name in arguments.sections or SECTIONS:
            scored = run_section(name, pool, arguments)
            if scored and arguments.json:
                store(arguments.json, name + suffix, scored)
            tables += scored
    if not tables:
        sys.exit("No case in these sections matches --only and --contenders.")
    print(f"{report.summary(tables)} The run took {perf_counter() - start:.0f} s.\n")
    print("Hardware: {hardware}.\nVersions: {versions}.".format(**machine.describe()))
    shown = (entry for table in tables for row in table["rows"] for entry in row["best"].values())
    return int(any(entry["fault"] for entry in shown))


if __name__ == "__main__":
    sys.exit(main())
