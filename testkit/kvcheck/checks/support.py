"""What the baseline can run, the new build can run. It takes both builds to tell, so the search asks, not a trial."""

from kvcheck.cases.outcome import Kind

LOST_SUPPORT = Kind(
    "lost support",
    effect="no longer runs, though it does in the baseline",
    expected="The model, the options and the calls work, as they did before.",
    gist=lambda failure: failure.message,
    has_program=False,
)
