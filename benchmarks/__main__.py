"""`python -m benchmarks [SUITE...]`: runs some suites, or all that need no GPU.

A suite is a module of this package with a `main()`, which checks its results and reports them.
"""

import importlib
import os
import platform
import sys

SUITES = (
    "intervals",
    "sync",
    "fp8",
    "checkpoints",
    "state",
    "matrix",
    "flat",
    "buckets",
    "versions",
    "plans",
    "first_runs",
    "card_counts",
    "fixed_costs",
    "bounds",
    "limits",
    "growth",
    "cluster",
    "delta",
    "engines",
    "live_matrix",
    "sglang",
    "generation",
    "following",
    "adapters",
    "slow_routes",
)


def main() -> None:
    chosen = sys.argv[1:] or SUITES
    unknown = set(chosen) - {*SUITES, "gpu"}
    if unknown:
        sys.exit(f"unknown suite {unknown.pop()}; choose from {', '.join(SUITES)}, gpu")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for suite in chosen:
        print(f"\n== {suite}", flush=True)
        importlib.import_module(f"benchmarks.{suite}").main()


if __name__ == "__main__":
    main()
