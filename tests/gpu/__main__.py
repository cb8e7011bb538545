"""Checks stepwell on this machine's GPU, and writes one report. It installs nothing.

The optimizers and the benchmark need torch, NumPy, Numba and pytest. What needs more is skipped by
name. It ends within its time: tests that have not begun by then are reported as not run.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu import report

ROOT = Path(__file__).parents[2]
BENCHMARK_SHARE = 0.25  # of the time, at most
LAST_TEST_SECONDS = 25  # for those that have begun to finish


def options():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=7.5, help="the most that it may take")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument("--processes", type=int, default=min(cores, 8), help="that share the GPU")
    return parser.parse_args()


def start(log, *arguments):
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    with log.open("w") as output:
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def crashes(processes, deadline):
    """Wait for the processes, by their logs. Return the end of the log of each that broke down."""
    found = []
    for log, process in processes.items():
        try:
            if process.wait(max(0, deadline - time.time())) not in (0, 5):  # 5: it had no test
                found.append(f"Status {process.returncode}:\n{log.read_text()[-3000:]}")
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that a test ends the processes that it started
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            process.kill()
    return found


def records(folder, pattern):
    lines = (line for file in folder.glob(pattern) for line in file.read_text().splitlines())
    return [json.loads(line) for line in lines]


def check(given, folder):
    began = time.time()
    end = began + 60 * given.minutes
    print("Measuring the step, with the device to itself.", flush=True)
    seconds, log = BENCHMARK_SHARE * (end - began), folder / "benchmark.log"
    words = given.device, seconds / 2, folder / "benchmark.json"
    broken = crashes({log: start(log, "-m", "tests.gpu.benchmark", *words)}, began + seconds)
    if broken and not (folder / "benchmark.json").exists():
        sys.exit(broken[0].strip().splitlines()[-1])

    print(f"Testing in {given.processes} processes, for {end - time.time():.0f} s at most.")
    running = {}
    for number in range(given.processes):
        log = folder / f"{number}.log"
        running[log] = start(
            log,
            *("-m", "pytest", "-q", "-p", "tests.gpu.plugin", "-p", "no:cacheprovider"),
            *("-o", "filterwarnings=error:stepwell's fused"),  # other libraries may warn
            f"--device={given.device}",
            f"--basetemp={folder / str(number)}",
            f"--share={number}/{given.processes}",
            f"--until={end - LAST_TEST_SECONDS}",
            f"--record={folder / f'tests-{number}.json'}",
        )
    broken += crashes(running, end)
    measured, tested = records(folder, "benchmark.json"), records(folder, "tests-*.json")
    return report.written(measured, tested, broken, time.time() - began)


def main():
    given = options()
    given.report.write_text("The check did not finish.\n")  # a path that cannot be used fails now
    with tempfile.TemporaryDirectory(prefix="stepwell-gpu-") as folder:
        summary, details, passed = check(given, Path(folder))
    given.report.write_text(summary + details)
    print(f"\n{summary}\nThe whole report is in {given.report}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
