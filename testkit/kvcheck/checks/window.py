"""A window ends where the model says. Self-replay cannot see that, as every session would have the same wrong one."""

from kvcheck.cases.outcome import Kind
from kvcheck.checks.check import Check, Failed, Influence

_UNMOVED = 1e-6
"""A token that is out of view leaves the logits as they are, to the last bit or nearly."""

WRONG_WINDOW = Kind(
    "wrong window",
    effect="shows that the window has the wrong size",
    expected="With one layer, the oldest token in the window changes the logits, and the one before it does not.",
    has_program=False,
)


class WindowEdge(Check):
    name = "window"

    def on_influence(self, influence: Influence) -> None:
        self.count(obstacle=influence.obstacle)
        window = f"the window of {influence.window.size}" if influence.window else "the view of a full layer"
        if influence.outside > influence.tolerance:
            message = f"{window} is too wide: a token just outside it changes the logits by {influence.outside:.2g}"
            raise Failed(WRONG_WINDOW, message)
        if not influence.obstacle and influence.inside < _UNMOVED:
            raise Failed(WRONG_WINDOW, f"{window} is too narrow: a token just inside it does not change the logits")
