"""Seconds from a fault on one of three ranks until `meshwright run` has ended the job.

python benchmarks/distributed_faults.py
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / "tests/distributed/programs/faulty.py"
TIMEOUT = 3
FAULTS = ("raise", "exit0", "exit3", "SIGKILL", "other-call", "other-shape")
STALLS = ("sleep", "SIGSTOP", "hold-gil")


def measure(fault: str, culprit: int) -> tuple[float, str]:
    command = [sys.executable, "-m", "meshwright", "run", "-n", "3", "--timeout", str(TIMEOUT)]
    command += [str(PROGRAM), fault, str(culprit), "sum" if fault == "other-shape" else "barrier"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    seconds = time.time() - float(re.findall(r"fault at (\S+)", done.stdout)[0])
    verdict = re.findall(r"^error: (.*)", done.stderr, re.MULTILINE)[0]
    assert done.returncode == 1 and "got a result" not in done.stdout, done.stdout
    assert f"rank {culprit}" in verdict, done.stderr
    return seconds, verdict


def main() -> None:
    print(f"{'timeout ' + str(TIMEOUT) + ' s':14}on rank 1  on rank 0")
    for fault in FAULTS + STALLS:
        (ordinary, verdict), (coordinator, _) = measure(fault, 1), measure(fault, 0)
        print(f"{fault:14}{ordinary:9.1f}{coordinator:11.1f}  {verdict}", flush=True)
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
