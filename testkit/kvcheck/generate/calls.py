"""Moves for the calls that only some memories have. A target is sent those that it declares in its `extras`."""

from typing import Any

from kvcheck.cases.decode import Decode
from kvcheck.cases.decode_variants import AbortedDecode, UnplacedDecode
from kvcheck.cases.ops import Clear, Load, Op, Relay, Save, SeqRm
from kvcheck.generate.moves import Moves

_SLOT = 2
"""One that the other moves do not save to."""


class Calls(Moves):
    def checkpoint(self) -> list[Op]:
        """As a server does: go on past the window, here or in another sequence, and come back."""
        choices, seq = self._choices, self._seq
        save = Save(seq, _SLOT, partial=True, device=choices.one_in(3))
        onward: list[Op] = [self._decode(seq, self._length())]
        onward += [self._decode(self._any_seq(), choices.pick((1, 9, 40)))] if choices.one_in(2) else []
        return [save, *onward] if choices.one_in(4) else [save, *onward, Load(seq, _SLOT)]

    def stash(self) -> list[Op]:
        """In a file or on the device, while the memory moves on."""
        whole = self._choices.one_in(4)
        file = whole or self._choices.one_in(2)
        save = Save(None if whole else self._seq, _SLOT, device=not file, file=file)
        return [save, *self.decode(), Load(None if whole else self._any_seq(), _SLOT)]

    def relay(self) -> list[Op]:
        choices, options = self._choices, self._history.options
        others: dict[str, Any] = {
            "n_ctx": choices.pick((2 * options.n_ctx, max(options.n_ctx // 2, 1), options.n_ctx + 1)),
            "n_seq_max": options.n_seq_max + choices.pick((-1 if self._is_far else 1, -1)) or 2,
            "kv_unified": not options.kv_unified,
            "swa_full": not options.swa_full,
            "n_rollback": 0 if options.n_rollback else 2,
            "flash_attn": not options.flash_attn,
            "cache_type": "f16" if options.cache_type == "f32" else "f32",
        }
        names = [choices.pick(("n_ctx", *others)) for _ in range(choices.pick((1, 1, 2)))]
        context = {name: others[name] for name in names}
        if min(context.get("n_ctx", options.n_ctx), options.n_ctx) <= options.n_seq_max:  # too few cells to divide
            return []
        whole = choices.one_in(3)
        save = Save(None if whole else self._seq, _SLOT, file=choices.one_in(4))
        return [save, Relay(_SLOT, context), Load(None if whole else self._any_seq(), _SLOT)]

    def spoil(self) -> list[Op]:
        """Load a damaged snapshot, mostly into an empty place; then carry on there, or try the sound one."""
        choices, dst = self._choices, None if self._choices.one_in(3) else self._any_seq()
        file = choices.one_in(3)
        save = Save(dst if dst is None else self._seq, _SLOT, file=file)
        in_header, anywhere = choices.below(96), choices.below(2**16)
        damaged = choices.pick(
            (
                Load(dst, _SLOT, cut=1 + anywhere // choices.pick((2**13, 2**6, 2**3))),
                Load(dst, _SLOT, flip=in_header),
                Load(dst, _SLOT, flip=in_header),
                Load(dst, _SLOT, flip=anywhere),
                Load(dst, _SLOT, pad=choices.pick((1, 64))),
            )
        )
        emptied: list[Op] = [] if choices.one_in(4) else [Clear() if dst is None else SeqRm(dst)]
        onward: list[Op] = [self._decode(dst or 0, 2), Load(dst, _SLOT)]
        return [save, *emptied, damaged, choices.pick(onward)]

    def abort(self) -> list[Op]:
        """kvengine asks whether to stop at each micro-batch, and llama.cpp at each node of its graph."""
        after = self._choices.below(self._choices.pick((1, 3, 100, 400)))
        return [AbortedDecode(op.feeds, interleave=op.interleave, after=after) for op in self._decodes()]

    def unplaced(self) -> list[Op]:
        return [
            UnplacedDecode(tuple(feed._replace(start=None) for feed in op.feeds), op.logits, op.interleave)
            for op in self._decodes()
        ]

    def wipe(self) -> list[Op]:
        return [Clear(data=True)]

    def _decodes(self) -> list[Decode]:
        return [op for op in self.decode() if isinstance(op, Decode)]
