"""Turns readings into ratios and verdicts, as the plain records that the JSON file holds."""

from statistics import geometric_mean
from typing import Any

from benchmarks.cases import SUBJECT, Case, Table
from benchmarks.race import Result

Record = dict[str, Any]

# A peer above the first share of the peak leaves no room for 2x; the second is then the goal.
BUSY_PEER, NEAR_PEAK = 0.4, 0.8


def score_entry(result: Result) -> Record:
    return {
        "column": result.entry.column,
        "variant": result.entry.variant,
        "threads": result.entry.threads,
        "value": None if result.fault else result.value,
        "readings": result.readings,
        "losses": result.losses,
        "fault": result.fault,
    }


def best_of_each_column(entries: list[Record]) -> dict[str, Record]:
    ranked = sorted(entries, key=lambda entry: (bool(entry["fault"]), entry["value"] or 0))
    columns = dict.fromkeys(entry["column"] for entry in entries)
    return {name: next(entry for entry in ranked if entry["column"] == name) for name in columns}


def score_case(table: Table, case: Case, results: list[Result], peak: float | None) -> Record:
    entries = [score_entry(result) for result in results]
    best = best_of_each_column(entries)
    values = {name: entry["value"] for name, entry in best.items() if not entry["fault"]}
    own = values.pop(SUBJECT, None)
    rival = min(values, key=values.get, default=None)
    ratio = values[rival] / own if own and rival else None
    flop_rate = case.flops / own if own and case.flops else None
    met = None
    if case.goal and ratio:
        met = ratio >= case.goal
        if table.near_peak_suffices and peak and flop_rate:
            met |= flop_rate / ratio > BUSY_PEER * peak and flop_rate >= NEAR_PEAK * peak
    elif case.ceiling and own:
        met = own <= case.ceiling
    return {
        "name": case.name,
        "about": case.about,
        "best": best,
        "fastest_peer": rival,
        "ratio": ratio,
        "goal": case.goal,
        "ceiling": case.ceiling,
        "met": met,
        "flop_rate": flop_rate,
        "entries": entries,
    }


def score_table(table: Table, rows: list[Record], peak: float | None) -> Record:
    ratios = [row["ratio"] for row in rows if row["ratio"]]
    mean = geometric_mean(ratios) if ratios else None
    # The goal for the mean is about the whole table, so a part of it gets no verdict.
    judged = table.mean_goal and len(ratios) == len(table.cases)
    return {
        "title": table.title,
        "unit": table.unit,
        "peak": peak,
        "rows": rows,
        "mean": mean,
        "mean_goal": table.mean_goal,
        "mean_met": mean >= table.mean_goal if judged else None,
    }
