"""How long `import checkrail` takes, against importing the libraries that it is built on."""

import statistics
import subprocess
import sys

from paired import report

BASELINE = "import wrapt, structlog, cachetools; from pydantic import BaseModel"


def milliseconds(statement):
    timed = f"import time; t = time.process_time(); {statement}; print(time.process_time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", timed])) * 1000


if __name__ == "__main__":
    pairs = [(milliseconds("import checkrail"), milliseconds(BASELINE)) for _ in range(22)][1:]
    report("import checkrail, CPU milliseconds", statistics.median(ours for ours, _ in pairs))
    report("import checkrail / its libraries", statistics.median(a / b for a, b in pairs), 1.5)
