"""How long `checkrail verify` takes on each example policy, start-up included.

Exits 1 if one takes more than 10 seconds, or does not verify.
"""

import subprocess
import sys
import time
from pathlib import Path

POLICIES = Path(__file__).resolve().parents[2] / "examples" / "policies"
ALLOWED_SECONDS = 10


def main():
    failed = False
    for policy in sorted(POLICIES.glob("*.yaml")):
        started = time.perf_counter()
        command = [sys.executable, "-m", "checkrail", "verify", str(policy)]
        code = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
        seconds = time.perf_counter() - started
        print(f"verify {policy.name:<20} {seconds:5.2f} s, exit {code}")
        failed |= code != 0 or seconds > ALLOWED_SECONDS
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
