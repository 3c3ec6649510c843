"""Scored tables as Markdown."""

from benchmarks.scores import Record

UNITS = {"µs": 1e-6, "ms": 1e-3, "s": 1.0, "MiB": 2.0**20}
VERDICTS = {True: "yes", False: "**no**", None: ""}

# Some machines change speed for minutes at a time. Rounds this far apart are shown as a range.
TWO_STATES = 1.3


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def at_least(goal: float | None) -> str:
    return f"{round(goal, 2):g}x" if goal else ""


def measurement(entry: Record | None, unit: str, bold: bool) -> str:
    if entry is None:
        return ""
    if entry["fault"]:
        return "failed"
    low, high = min(entry["readings"]), max(entry["readings"])
    value, start, end = (number(x / UNITS[unit]) for x in (entry["value"], low, high))
    text = f"**{value}**" if bold else value
    return f"{text} ({start} to {end})" if high > TWO_STATES * low else text


def setting(entry: Record | None) -> str:
    if entry is None or not entry["threads"]:
        return ""
    threads = "1 thread" if entry["threads"] == 1 else f"{entry['threads']} threads"
    return ", ".join(filter(None, (entry["variant"], threads)))


def speed(rate: float | None, peak: float | None) -> str:
    if not rate:
        return ""
    return number(rate / 1e9) + (f" ({rate / peak:.0%} of peak)" if peak else "")


def cells(row: Record, columns: list[str], table: Record) -> dict[str, str]:
    unit, best, rival = table["unit"], row["best"], row["fastest_peer"]
    ceiling = row["ceiling"] and f"under {row['ceiling'] / UNITS[unit]:g} {unit}"
    return {
        "Case": row["name"],
        "Job": row["about"],
        **{name: measurement(best.get(name), unit, name == rival) for name in columns},
        "Fastest peer's setting": setting(best.get(rival)),
        "canter's GFLOP/s": speed(row["flop_rate"], table["peak"]),
        "Ratio": times(row["ratio"]),
        "Goal": ceiling or at_least(row["goal"]),
        "Met": VERDICTS[row["met"]],
    }


def mean_cells(table: Record) -> dict[str, str]:
    return {
        "Case": "geometric mean",
        "Ratio": times(table["mean"]),
        "Goal": at_least(table["mean_goal"]),
        "Met": VERDICTS[table["mean_met"]],
    }


def grid(rows: list[dict[str, str]]) -> list[str]:
    """Aligned, so that it reads in a terminal too, and without the empty columns."""
    names = [name for name in rows[0] if any(row.get(name) for row in rows)]
    body = [[row.get(name, "") for name in names] for row in rows]
    widths = [max(map(len, column)) for column in zip(names, *body, strict=True)]
    lines = [names, ["-" * width for width in widths], *body]
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]


def faults(table: Record) -> list[str]:
    return [
        f"- {row['name']}, {entry['column']} {setting(entry)}".rstrip() + f": {entry['fault']}"
        for row in table["rows"]
        for entry in row["entries"]
        if entry["fault"]
    ]


def markdown(table: Record) -> str:
    columns = list(dict.fromkeys(name for row in table["rows"] for name in row["best"]))
    rows = [cells(row, columns, table) for row in table["rows"]]
    if table["mean"] and len(rows) > 1:
        rows.append(mean_cells(table))
    blocks = [[f"### {table['title']} ({table['unit']})"], grid(rows), faults(table)]
    return "".join("\n".join(block) + "\n\n" for block in blocks if block)


def summary(tables: list[Record]) -> str:
    verdicts = [row["met"] for table in tables for row in table["rows"]]
    verdicts += [table["mean_met"] for table in tables]
    met, missed = verdicts.count(True), verdicts.count(False)
    return f"{met} of {met + missed} goals met." if met + missed else "No goal was judged."
