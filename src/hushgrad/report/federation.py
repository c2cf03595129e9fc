"""The report's section on a federated run: its rounds, its clients and what they sent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hushgrad.errors import RunError
from hushgrad.report import charts
from hushgrad.report.charts import Chart, Series
from hushgrad.report.run import Run
from hushgrad.runs import files
from hushgrad.runs.federation import FINDINGS

_METRICS = {"accuracy": "Accuracy", "rmse": "Typical error (RMSE)", "loss": "Loss"}
_COLOURS, _MOST_LISTED = 10, 100


@dataclass(frozen=True)
class Section:
    """`mix` of a client is (colour, share, label) for each of `legend` that it has rows of."""

    totals: Mapping[str, int]
    sent: Mapping[str, str]
    charts: list[Chart]
    metric: str
    metric_name: str
    held_out: bool
    spread: Mapping[str, float] | None
    legend: list[str]
    clients: list[dict[str, Any]]


def section(run: Run) -> Section | None:
    if run.record.federation is None:
        return None
    history = run.folder.history()
    totals, found = history[-1]["totals"], _findings(run)
    metric = found.get("metric") or next(
        (key for key in _METRICS if key in history[-1].get("test", {})), "loss"
    )
    scores = [each for each in found.get("scores", []) if each["value"] is not None]
    legend, clients = _clients(found, {each["name"]: each for each in scores})
    drawn = [_by_round(history, metric), _spread_chart(scores, metric), _traffic(history)]
    return Section(
        totals=totals,
        sent={way: size(totals[f"bytes_{way}"]) for way in ("down", "up")},
        charts=[chart for chart in drawn if chart.series],
        metric=metric,
        metric_name=_METRICS[metric],
        held_out=found.get("held_out", False),
        spread=_spread(scores),
        legend=legend,
        clients=clients,
    )


def _findings(run: Run) -> dict[str, Any]:
    try:
        found = files.read_json(run.folder.private / FINDINGS, "federation")
    except RunError:
        return {}
    return found if found.get("run") == run.record.id else {}


def _unit(count: float) -> tuple[int, str]:
    power = min((len(str(int(count))) - 1) // 3, 4)
    return 1000**power, ("bytes", "kB", "MB", "GB", "TB")[power]


def size(count: float) -> str:
    unit, name = _unit(count)
    return f"{round(count / unit, 1):,g} {name}"


def _by_round(history: Sequence[Mapping[str, Any]], metric: str) -> Chart:
    split, name = ("test", "Held out") if "test" in history[-1] else ("train", "Training")
    points = [(each["step"], each.get(split, {}).get(metric)) for each in history]
    series = [Series(name, points, "first", "both")]
    return charts.curves(
        f"{_METRICS[metric]} by round", "Round", series, share=metric == "accuracy"
    )


def _traffic(history: Sequence[Mapping[str, Any]]) -> Chart:
    unit, name = _unit(history[-1]["totals"]["bytes_down"])
    series = [
        Series(said, [(0, 0), *((e["step"], e["totals"][key] / unit) for e in history)], style)
        for said, key, style in (
            ("To clients", "bytes_down", "first"),
            ("From clients", "bytes_up", "second"),
        )
    ]
    return charts.curves(f"Sent so far, in {name}", "Round", series, include=[0])


def _spread_chart(scores: Sequence[Mapping[str, Any]], metric: str) -> Chart:
    values = sorted((each["value"] for each in scores), reverse=metric != "accuracy")
    points = [(rank, value) for rank, value in enumerate(values, start=1)]
    series = [Series("A client", points, "third" + " cloud" * (len(values) > 30), "dots")]
    title = f"{_METRICS[metric]} over clients"
    return charts.curves(title, "Clients, from worst to best", series, share=metric == "accuracy")


def _spread(scores: Sequence[Mapping[str, Any]]) -> dict[str, float] | None:
    if not scores:
        return None
    values = np.array([each["value"] for each in scores])
    return {
        "lowest": float(values.min()),
        "median": float(np.median(values)),
        "highest": float(values.max()),
        "clients": len(values),
        "rows": int(np.median([each["rows"] for each in scores])),
    }


def _clients(
    found: Mapping[str, Any], scores: Mapping[str, Mapping[str, Any]]
) -> tuple[list[str], list[dict[str, Any]]]:
    """The labels that get a colour each, and the table's rows."""
    clients, labels = found.get("clients", []), found.get("labels") or []
    totals: Counter[int] = Counter()
    for client in clients:
        totals.update(dict(client.get("labels", [])))
    most = len(totals) if len(totals) <= _COLOURS else _COLOURS - 1
    colours = {label: at for at, label in enumerate(sorted(n for n, _ in totals.most_common(most)))}
    legend = [labels[label] for label in colours]
    legend += [f"{len(totals) - most:,} others"] * (len(totals) > most)
    rows = []
    for client in clients[:: -(-len(clients) // _MOST_LISTED) or 1]:
        mix: Counter[int] = Counter()
        for label, count in client.get("labels", []):
            mix[colours.get(label, most)] += count
        shares = [(at, mix[at] / client["rows"], legend[at]) for at in sorted(mix)]
        rows.append({**client, "mix": shares, "score": scores.get(client["name"], {}).get("value")})
    return legend, rows
