"""Writes the GPU check's report in Markdown, from the records of the benchmark and the tests."""

import collections

PARTS = {
    "tests/optim/": "Optimizers",
    "tests/kernels/": "Kernels",
    "tests/distributed/": "replicate and shard, on one rank",
    "tests/session/": "Sessions and exact resume",
    "": "Others",
}
OUTCOMES = ("passed", "failed", "skipped", "unfinished", "not run")
MOST_FAILURES_SHOWN = 20


def written(measured, tested, crashes, seconds):
    """The summary, the details that follow it, and whether the check has passed."""
    about, *rows = measured or [{"machine": "The machine is unknown.", "device": None}]
    latest = {each["test"]: each for each in tested}.values()
    by_outcome = {name: [each for each in latest if each["outcome"] == name] for name in OUTCOMES}
    passed = bool(by_outcome["passed"]) and not (by_outcome["failed"] or crashes)
    verdict = "passed" if passed else "FAILED"
    if left := len(by_outcome["not run"]) + len(by_outcome["unfinished"]):
        verdict += f"; {left} tests were not finished (--minutes gives more time)"
    rehearsal = " This was a rehearsal on the CPU." * (about["device"] == "cpu")
    summary = [
        f"# stepwell's GPU check: {verdict}\n",
        f"{about['machine']}. It took {seconds:.0f} s.{rehearsal}\n",
        *_table(["Part", *OUTCOMES], _counts(latest)),
        *_table(
            ["Work", "Model", "Step", "torch's fused", "Speed-up", "Memory limit", "Back end"],
            map(_measurement, rows),
        ),
        *_skips(by_outcome["skipped"]),
    ]
    details = [f"\n## A process broke down\n\n```text\n{each}\n```" for each in crashes]
    details += [f"\n## Unfinished: {each['test']}" for each in by_outcome["unfinished"]]
    for at, each in enumerate(by_outcome["failed"]):
        details += [f"\n## Failed: {each['test']}"]
        details += [f"\n```text\n{each['detail']}\n```"] * (at < MOST_FAILURES_SHOWN)
    return "\n".join(summary) + "\n", "\n".join(details), passed


def _counts(tests):
    counts = collections.defaultdict(collections.Counter)
    for each in tests:
        counts[next(filter(each["test"].startswith, PARTS))][each["outcome"]] += 1
    return [[PARTS[key], *(counts[key][o] for o in OUTCOMES)] for key in PARTS if key in counts]


def _measurement(row):
    if "reason" in row:
        return [row["work"], row["model"], row["reason"], *[""] * 4]
    fused, limit = row["torch_seconds"].get("fused"), row["limit_bytes_per_second"] / 1e9
    return [
        row["work"],
        row["model"],
        f"{1e3 * row['seconds']:.3f} ms",
        f"{1e3 * fused:.3f} ms" if fused else "none",
        f"{row['speedup']:.2f}x {row['torch_best']}",
        f"{row['share_of_limit']:.0%} of {limit:.0f} GB/s",
        row["backend"],
    ]


def _skips(skipped):
    files = collections.defaultdict(set)
    for each in skipped:
        files[each["detail"]].add(each["test"].partition("::")[0])
    return [f"- Skipped, {why}: {', '.join(sorted(names))}" for why, names in sorted(files.items())]


def _table(heads, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in [heads, ["---"] * len(heads), *rows]]
    return [*lines, ""]
