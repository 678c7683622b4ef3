"""Controls: faults that kvcheck itself puts between the checker and the target, to see that it would notice."""

import enum

MARKED = 77
"""The token that is sent as another."""
UNSEEN = "unseen"
"""The request that only fills a server's cache for a control, and is not judged."""


class Control(enum.StrEnum):
    """Each is a rule for all the steps of a case, so that it outlasts the edits with which a failure is excused."""

    TOKEN = "a wrong past"
    FAR_TOKEN = "one wrong token among many"
    COPY = "a copy that is not made"
    REMOVAL = "a removal that is not made"
    SHIFT = "a shift by one too many"
    CUT = "an answer that is cut short"
