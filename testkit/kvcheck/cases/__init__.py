"""Operations, cases, case files and outcomes."""

from kvcheck.cases import (
    ops as ops,  # so that its operations are in `operation.KINDS`
    requests as requests,
)
