"""What the runner and the Mamba kernels do with recurrent states.

A state's block has its SSM state in slot 0. Its convolution state follows, a slot for each token of the last step.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from kvcheck.ext import Slot
from kvcheck.targets.vllm.asking import call
from kvcheck.targets.vllm.memory import NULL_BLOCK, SCRATCH, Lane, Memory, RunnerRow

_PADDED = "a prefill that was padded with drafts"
_COLLIDED = "a checkpoint that was saved over it"


class States:
    def __init__(self, memory: Memory, lane: Lane, config: Any, checkpoint_alignment: int | None) -> None:
        self._memory, self._lane, self._config, self._alignment = memory, lane, config, checkpoint_alignment
        self._length = 2 + config.num_speculative_tokens

    def move(self, moves: Sequence[tuple[RunnerRow, int, int, int]]) -> None:
        """From one column to another, as it was so many tokens into the last step. One kernel moves them all at once
        [worker/mamba_utils.py: _copy_mamba_state_block]."""
        states = [(self._slots(row, src + bias)[0], self._slots(row, src)[1 + bias :]) for row, src, _, bias in moves]
        for (row, _, dst, _), (ssm, conv) in zip(moves, states, strict=True):
            self._write(row, dst, [ssm, *conv])

    def read(self, row: RunnerRow) -> None:
        """A first chunk starts from zeros, and a decode from the last token that was accepted."""
        if row.start:
            bias = row.n_accepted - 1 if _is_decode(row) else 0
            self._expect(row, row.block(self._lane, row.column + bias), 0)
            self._expect(row, row.block(self._lane, row.column), 1 + bias)

    def _expect(self, row: RunnerRow, id: int, slot: int) -> None:
        found = [self._memory.read(id, self._lane, self._length)[slot]]
        self._memory.slots.compare(
            found, row.text, row.start - 1, where=lambda at: f"block {id}", reader="a state layer"
        )

    def write(self, row: RunnerRow, checkpoint: tuple[int, int] | None) -> None:
        """A decode keeps the state after each token, for drafts to be rolled back. A prefill keeps the last, and
        perhaps a checkpoint [attention/backends/mamba_attn.py, mamba2_attn.py]."""
        computed = row.computed()
        if _is_decode(row):
            self._write(row, row.column, [computed[0], *computed])
            for i, state in enumerate(computed[1:], 1):
                self._write(row, row.column + i, [state])
            return
        self._write(row, row.column, self._whole(_PADDED if row.stop > row.n_kept else computed[-1]))
        if checkpoint:  # after the convolution state, and so over it [../model_executor/layers/mamba/mamba_mixer2.py]
            offset, id = checkpoint
            collides = id == row.block(self._lane, row.column)
            self._write_block(row, id, self._whole(_COLLIDED if collides else computed[offset - 1]))

    def checkpoint(self, id: str, row: RunnerRow, output: Any) -> tuple[int, int] | None:
        """After how many of a prefill's tokens the state is saved, and in which block.

        The scheduler orders that; or, in a release whose orders do not say, the runner works it out.
        """
        if not self._alignment or _is_decode(row):
            return None
        if hasattr(output, "mamba_prefill_checkpoints"):
            offset, block = (output.mamba_prefill_checkpoints or {}).get(self._lane.group, {}).get(id, (0, NULL_BLOCK))
            return (offset, block) if offset else None
        mamba = importlib.import_module("vllm.model_executor.layers.mamba.checkpoint")
        cache, drafts, block_size = self._config.cache_config, self._config.speculative_config, self._lane.block_size
        n_ahead = getattr(self._config, "num_hash_lookahead_tokens", 0)
        (offset,), (column,) = call(
            mamba.compute_mamba_prefill_checkpoints,
            seq_lens=[row.stop],
            query_lens=[row.n_tokens],
            hash_block_size=getattr(cache, "hash_block_size", cache.prefix_match_unit or block_size),
            mamba_block_size=block_size,
            checkpoint_alignment=self._alignment,
            drop_eagle_block=hasattr(drafts, "use_eagle_block_drop") and drafts.use_eagle_block_drop() and not n_ahead,
            cache_hit_alignment_tokens=getattr(cache, "cache_hit_alignment_tokens", None),
            num_hash_lookahead_tokens=n_ahead,
        )
        return (offset, row.block(self._lane, column)) if offset else None

    def _whole(self, state: Slot) -> list[Slot]:
        return [state, state] + [SCRATCH] * (self._length - 2)

    def _slots(self, row: RunnerRow, column: int) -> list[Slot]:
        return self._memory.held(row.block(self._lane, column), self._lane, self._length)

    def _write(self, row: RunnerRow, column: int, values: list[Slot]) -> None:
        self._write_block(row, row.block(self._lane, column), values)

    def _write_block(self, row: RunnerRow, id: int, values: list[Slot]) -> None:
        if id != NULL_BLOCK:  # the kernels take that for padding
            self._memory.fill(row, self._lane, id, self._length, 0, values)


def move_to_the_steps_end(groups: Sequence[States], rows: Sequence[RunnerRow], block_size: int) -> None:
    """[worker/mamba_utils.py: preprocess_mamba_align_fused_kernel]"""
    moves = []
    for row in rows:
        src, row.column = row.column, (row.stop - 1) // block_size
        if 0 <= src != row.column:
            moves.append((row, src, row.column, row.n_accepted - 1))
            row.n_accepted = 1
    for group in groups:
        group.move(moves)


def save_crossed_edges(groups: Sequence[States], rows: Sequence[RunnerRow], block_size: int) -> None:
    """Where accepted tokens reach a block's edge, that block gets the state at the edge
    [worker/mamba_utils.py: postprocess_mamba_fused_kernel]."""
    moves = []
    for row in rows:
        edge, first = row.n_kept - row.n_kept % block_size, row.n_kept - row.n_accepted + 1
        if edge >= first:
            moves.append((row, row.column, edge // block_size - 1, edge - first))
            if row.column == edge // block_size - 1:
                row.n_accepted = 1
    for group in groups:
        group.move(moves)


def _is_decode(row: RunnerRow) -> bool:
    """So is a prompt's last token, once there is a state [worker/gpu/model_runner.py: gather_batch_req_state]."""
    return row.start > 0 and row.n_tokens - row.n_drafts == 1
