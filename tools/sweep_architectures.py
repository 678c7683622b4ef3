"""Compares every exact architecture with the other engines, for each value that is drawn, and fuzzes it for longer.

It also loads each one's fixtures in those engines' own front ends. Arguments go to pytest.
"""

import os
import subprocess
import sys

from kvengine.ext import architectures


def main() -> int:
    required = [f"--require={name}" for name in ("llama.cpp", "transformers", "mlx-lm")]
    tests = ["pytest", "-q", *required, *sys.argv[1:], "tests/engine/test_peers.py", "tests/testkit/test_fixtures.py"]
    run = ["kvcheck", "run", *(each.name for each in architectures()), "--examples", "100", "--backend"]
    for command in [tests] if "--help" in sys.argv else [tests, [*run, "cpu"], [*run, "simulated"]]:
        done = subprocess.run([sys.executable, "-m", *command], env={**os.environ, "KVCHECK_SWEEP": "1"}, check=False)
        if done.returncode:
            return done.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main())
