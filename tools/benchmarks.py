"""The speed and memory targets, each as a ratio measured in one run. Arguments go to pytest."""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    files = sorted(Path(__file__).parents[1].glob("tests/benchmarks/test_*.py"))
    sys.exit(pytest.main(["--quiet", "--capture", "no", *map(str, files), *sys.argv[1:]]))
