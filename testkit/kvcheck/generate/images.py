"""Images in a conversation: patches that share one position, and the positions that the text after them skips."""

from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.image import Image
from kvcheck.cases.ops import Load, Op, Save, SeqCp, SeqRm
from kvcheck.generate.moves import Moves


class Images(Moves):
    def image(self) -> list[Op]:
        choices = self._choices
        rows, columns = choices.pick((2, 1, 3, 4)), choices.pick((2, 1, 3, 5))
        seq = self._any_seq() if choices.one_in(4) else self._seq
        start = self._history.seqs[seq].next_pos
        patches = choices.tokens(rows * columns, self._history.model.n_vocab)
        ops, seq = self._in_parts(seq, patches, columns) if choices.one_in(2) else self._whole(seq, patches, columns)
        if not choices.one_in(4):  # text goes on beyond the image's last row and column
            ops.append(Decode((self._feed((seq,))._replace(start=start + max(rows, columns)),)))
        if choices.one_in(4):  # a chat is edited just before the image, just after it, or in the gap
            ops.append(SeqRm(seq, start + choices.below(max(rows, columns) + 1)))
        return ops

    def _whole(self, seq: int, patches: tuple[int, ...], columns: int) -> tuple[list[Op], int]:
        """Perhaps in one batch with another sequence's."""
        seqs = dict.fromkeys((seq, self._other()) if self._choices.one_in(3) else (seq,))
        feeds = tuple(Feed((each,), patches[i:] or patches) for i, each in enumerate(seqs))
        interleave = len(feeds) > 1 and self._choices.one_in(2)
        return [
            Decode(feeds, self._choices.pick(("all", "all", "last", "none")), interleave, image=Image(columns))
        ], seq

    def _in_parts(self, seq: int, patches: tuple[int, ...], columns: int) -> tuple[list[Op], int]:
        """As a server feeds an image that is longer than a batch. The rest may go to a copy, or a restored snapshot."""
        if len(patches) == 1:
            return self._whole(seq, patches, columns)
        n, other = 1 + self._choices.below(len(patches) - 1), self._any_seq()
        handovers: list[list[Op]] = [[], [SeqCp(seq, other)], [Save(seq, 1), Load(other, 1)]]
        handover = self._choices.pick(handovers)
        heir = other if handover else seq
        first = Decode((Feed((seq,), patches[:n]),), image=Image(columns))
        return [first, *handover, Decode((Feed((heir,), patches[n:]),), image=Image(columns, n))], heir
