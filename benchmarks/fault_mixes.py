"""Check invariants under random mixes of store, steps, cap, early stopping, faults and kills.

python -m benchmarks.fault_mixes [--count N] [--first-seed N] [--jobs N]

In each mix, the spend ledger must not fall below the mock API's bill, the bill must not exceed the
cap by more than one call, the final scores must equal a fault-free run's, and no cell may be `best`
while another is significantly better.
"""

import argparse
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.simulations.fault_mixes import FaultMix, check_mix


def find_violation(seed):
    """Return a description of the failure, or None. A failed mix's directory is kept."""
    mix = FaultMix.draw(seed)
    directory = Path(tempfile.mkdtemp(prefix=f"mix{seed}-"))
    try:
        check_mix(mix, directory)
    except Exception as error:
        return f"{mix}: {error!r} (see {directory})"
    shutil.rmtree(directory)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    started_at = time.monotonic()
    failure_count = 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for violation in filter(None, pool.map(find_violation, seeds)):
            failure_count += 1
            print(violation, flush=True)
    print(f"{failure_count} of {len(seeds)} mixes failed, in {time.monotonic() - started_at:.0f} s")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
