"""How long `import checkrail` takes, against importing the libraries that it is built on."""

import os
import statistics
import subprocess
import sys

from paired import report

BASELINE = "import wrapt, structlog, cachetools; from pydantic import BaseModel"


def milliseconds(statement):
    timed = f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", timed])) * 1000


if __name__ == "__main__":
    os.environ["CHECKRAIL_KEY"] = "a key for benchmarks"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    for statement, target in [
        ("import checkrail", 1.5),
        ("import checkrail; checkrail.Guard()", None),
    ]:
        pairs = [(milliseconds(statement), milliseconds(BASELINE)) for _ in range(16)][1:]
        report(f"{statement}, CPU milliseconds", statistics.median(ours for ours, _ in pairs))
        report(f"{statement} / its libraries", statistics.median(a / b for a, b in pairs), target)
