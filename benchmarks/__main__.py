import argparse
import importlib
import inspect

from stepwell._bench.machine import describe_machine, usable_device
from stepwell.errors import StepwellError

SUITES = (
    "step",
    "recipe",
    "matrices",
    "time_to_loss",
    "iteration",
    "memory",
    "lean_quality",
    "fallback",
    "lars",
    "sparse",
    "embeddings",
    "sdca",
    "session",
    "workers",
    "saving",
    "records",
    "tf_checkpoint",
    "graph",
    "servers",
    "startup",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument(
        "--device", default="cpu", help="for step, matrices, fallback and iteration"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite called {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    try:
        device = usable_device(arguments.device)
    except StepwellError as error:
        parser.error(str(error))
    print(describe_machine(device))
    for suite in arguments.suites or SUITES:
        run = importlib.import_module(f"benchmarks.{suite}").main
        if "device" in inspect.signature(run).parameters:
            run(arguments.only, device)
        elif device.type == "cpu":
            run(arguments.only)
        else:
            print(f"\nLeft out {suite}, which runs only on the CPU.")


main()
