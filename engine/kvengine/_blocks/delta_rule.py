"""The gated delta rule: a matrix a head, which forgets a little and is then corrected to map a key to its value."""

from typing import Any

from kvengine._backends.base import Array
from kvengine._backends.fused import fused
from kvengine._graph.ops import Recurrence


@fused
def _correct(xp: Any, state: Array, k: Array, v: Array, held: Array, beta: Array) -> None:
    state += k * ((v - held) * beta)


def _delta_step(xp: Any, state: Array, v: Array, q: Array, k: Array, decay: Array, beta: Array) -> tuple[Array, Array]:
    state = state * decay
    _correct(xp, state, k.transpose(0, 1, 2, 4, 3), v, xp.matmul(k, state), beta)
    return state, xp.matmul(q, state)


DELTA = Recurrence("delta", _delta_step)
"""Takes `v, q, k, decay, beta`. The state is (two axes of heads, keys, values), and the inputs broadcast against it,
with `v`, `q` and `k` as rows."""
