"""Writes the peer benchmark's files for some workloads.

Usage: FOLDER JOB-NETWORK-BATCH[-resident]...
"""

import sys
import traceback
from pathlib import Path

from peerbench.guests import fixtures


def export(name: str, parent: Path) -> bool:
    """The workload's folder appears whole, or not at all."""
    job, network, batch, *resident = name.split("-")
    write = fixtures.write_without_running if resident else fixtures.write
    unfinished = parent / f"{name}.part"
    try:
        write(job, network, int(batch), unfinished)
    except Exception:
        traceback.print_exc()
        return False
    unfinished.rename(parent / name)
    return True


if __name__ == "__main__":
    successes = [export(name, Path(sys.argv[1])) for name in sys.argv[2:]]
    sys.exit(0 if all(successes) else 1)
