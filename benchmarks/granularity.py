"""The granularity study on MAIA: what each unit of privacy costs in BLEU, and what it leaks.

    python -m benchmarks.granularity MAIA_FOLDER --out FOLDER [any flags of hushgrad train]

Each arm is a recipe, trained on train.json.gz, scored on the same sentences of test.json.gz, and
audited against the plain arm. It prints a table, and writes it to FOLDER with a plot, the figures
as JSON, and the runs. Whatever FOLDER already holds is reused, so the study can be stopped and
started again. Delete a .json there to repeat that step.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

ARMS = {
    "plain": "No privacy",
    "sentences": "Sentences, ε = 10",
    "documents": "Documents, ε = 10",
    "dialogues": "Dialogues, ε = 10",
}
SCORES = {"bleu": "BLEU", "bleu_no_speakers": "BLEU, no speakers", "chrf": "chrF"}


def processor_time():
    return os.times().children_user + os.times().children_system


def step(kept, *arguments):
    """A command's JSON and its processor time, from the file `kept` if it has been run."""
    if not kept.exists():
        print(f"hushgrad {' '.join(map(str, arguments))}", file=sys.stderr, flush=True)
        command, used = [sys.executable, "-m", "hushgrad", *map(str, arguments)], processor_time()
        done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(done.returncode)
        found = {**json.loads(done.stdout), "processor_seconds": processor_time() - used}
        staged = kept.with_suffix(".part")
        staged.write_text(json.dumps(found, indent=1))
        staged.replace(kept)
    return json.loads(kept.read_text())


def train(arm, options, flags):
    out = options.out
    data = [out / "train.jsonl", "--test", out / "test.jsonl", "--cache", out / "cache"]
    recipe = ["--config", f"maia-{arm}", "--test-limit", options.test_limit, *flags]
    step(out / f"{arm}.json", "train", *data, *recipe, "--out", out / arm, "--resume")
    if arm == "documents":
        step(out / "documents-by-sentence.json", "evaluate", out / arm, "--granularity", "sentence")


def audit(arm, options):
    out = options.out
    sizes = ["--limit", options.audit_limit, "--details", options.details]
    step(out / f"{arm}-audit.json", "audit", out / arm, "--base", out / "plain", *sizes)


def collect(out):
    """A line of the table for each arm that has finished, and one for the untuned model."""

    def read(name):
        path = out / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def scores(found, prefix, intervals, who=""):
        return {key: [found[prefix + key], *intervals[who + key]] for key in SCORES}

    lines, by_document = {}, {}
    for arm, name in ARMS.items():
        if (run := read(arm)) is None:
            continue
        own, before = (scores(run, *how) for how in _both(run))
        if arm == "documents":
            by_document = {"Untuned": before, name: own}
            if (again := read("documents-by-sentence")) is None:
                continue
            own = scores(again, "", again["intervals"])
        else:
            lines = {"Untuned": before, **lines}
            key = "gain_bleu_no_speakers"
            own["gain"] = [run[f"test_{key}"], *run["test_intervals"][key]]
        keys = "epsilon", "dialogue_epsilon", "steps", "batch_size", "processor_seconds"
        lines[name] = {**own, **{key: run.get(key) for key in keys}, **leaks(read(f"{arm}-audit"))}
    return {"by_sentence": lines, "by_document": by_document}


def _both(run):
    return ("test_", run["test_intervals"]), ("untuned_", run["test_intervals"], "untuned_")


def leaks(found):
    """One test for every arm: each row's loss, against its loss before training."""
    if found is None:
        return {}

    def auc(level):
        test = level and level["tests"].get("calibrated")
        return test and [test["auc"], *test["intervals"]["auc"]]

    personal = found.get("personal") or {}
    ranking = (personal.get("ranking") or {}).get("all")
    flagged = personal.get("all")
    return {
        "row_auc": auc(found["rows"]),
        "dialogue_auc": auc(found["units"]),
        "advantage": [found["advantage"], *found["intervals"]["advantage"]],
        "details_flagged": flagged and [flagged[s]["share"] for s in ("members", "control")],
        "rank_gap": ranking and [ranking["gap"], *ranking["gap_interval"]],
    }


def _ranged(digits):
    def shown(figures):
        value, *span = (None if x is None else f"{x:.{digits}f}" for x in figures)
        return value if None in span else f"{value} ({span[0]} to {span[1]})"

    return shown


def _shares(pair):
    return " / ".join("–" if each is None else f"{each:.0%}" for each in pair)


def markdown(title, lines, columns):
    rows = [[title, *(name for name, _ in columns.values())], ["---"] * (len(columns) + 1)]
    for name, line in lines.items():
        cells = ("–" if line.get(k) is None else show(line[k]) for k, (_, show) in columns.items())
        rows.append([name, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def tables(found):
    scores = {key: (name, lambda figures: f"{figures[0]:.1f}") for key, name in SCORES.items()}
    columns = {
        **scores,
        "gain": ("Gain, no speakers", _ranged(1)),
        "row_auc": ("Row AUC", _ranged(2)),
        "dialogue_auc": ("Dialogue AUC", _ranged(2)),
        "advantage": ("Advantage", _ranged(2)),
        "details_flagged": ("Details flagged, members / others", _shares),
        "rank_gap": ("Gap in details' rank", _ranged(2)),
    }
    work = {
        "epsilon": ("ε", "{:g}".format),
        "dialogue_epsilon": ("ε for 40 sentences", "{:g}".format),
        "steps": ("Steps", str),
        "batch_size": ("Units a step", "{:,}".format),
        "processor_seconds": ("Processor seconds", "{:,.0f}".format),
    }
    trained = {name: line for name, line in found["by_sentence"].items() if name != "Untuned"}
    parts = [
        ("Translating sentences", found["by_sentence"], columns),
        ("Translating documents", found["by_document"], scores),
        ("Work", trained, work),
    ]
    return "\n\n".join(markdown(*part) for part in parts if part[1]) + "\n"


def plot(lines, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.3 + 0.62 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for shift, key, colour in ((-0.19, "bleu", "#a9c4e0"), (0.19, "bleu_no_speakers", "#2a63a5")):
        values, lows, highs = zip(*(line[key] for line in lines.values()), strict=True)
        places = [row + shift for row in range(len(lines))]
        axes.barh(places, values, 0.36, color=colour, label=SCORES[key])
        axes.hlines(places, lows, highs, color="#222", linewidth=1)
        for place, value, high in zip(places, values, highs, strict=True):
            axes.text(high + 0.5, place, f"{value:.1f}", va="center", fontsize=9)
    axes.set_yticks(range(len(lines)), list(lines))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("MAIA test sentences, German to English, with 95% intervals")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("maia", type=Path, help="with train.json.gz and test.json.gz")
    parser.add_argument("--out", type=Path, default=Path("granularity-study"))
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS))
    parser.add_argument("--test-limit", type=int, default=1000, help="sentences to score; 0: all")
    parser.add_argument("--audit-limit", type=int, default=1000, help="rows a side; 0: no audits")
    parser.add_argument("--details", type=int, default=80, help="personal details to rank")
    options, flags = parser.parse_known_args()
    out = options.out
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The placeholders tell the audit which details are personal.
    known = options.maia / "placeholders.csv.gz"
    for split in ("train", "test"):
        files = [options.maia / f"{split}.json.gz", "--out", out / f"{split}.jsonl", "--overwrite"]
        step(
            out / f"{split}-data.json",
            "prepare",
            *files,
            *["--placeholders", known] * known.exists(),
        )
    for arm in dict.fromkeys([*options.arms, *["plain"] * bool(options.audit_limit)]):
        train(arm, options, flags)
    for arm in options.arms if options.audit_limit else ():
        audit(arm, options)
    found = collect(out)
    (out / "study.json").write_text(json.dumps(found, indent=1))
    (out / "study.md").write_text(tables(found), "utf-8")
    if found["by_sentence"]:
        plot(found["by_sentence"], out / "study.png")
    print(tables(found))


if __name__ == "__main__":
    main()
