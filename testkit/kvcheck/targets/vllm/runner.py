"""The stand-in for vLLM's model runner. It follows `execute_model` and `sample_tokens` [worker/gpu/model_runner.py]."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from kvcheck.ext import Breach
from kvcheck.targets.vllm.asking import call, flushes_first
from kvcheck.targets.vllm.images import Encoder
from kvcheck.targets.vllm.layers import Group
from kvcheck.targets.vllm.memory import SCRATCH, Lane, Memory, RunnerRow
from kvcheck.targets.vllm.offloading import Connector
from kvcheck.targets.vllm.states import States, move_to_the_steps_end, save_crossed_edges


class Runner:
    def __init__(
        self,
        config: Any,
        groups: Sequence[Group],
        checkpoint_alignment: int | None,
        memory: Memory,
        connector: Connector,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.n_computed: Counter[str] = Counter()
        """Of each request's prompt."""
        self.preempted: set[str] = set()
        self._config, self._memory, self._connector = config, memory, connector
        self._rows: dict[str, RunnerRow] = {}
        self._encoder, self._dice = Encoder(), random.Random(0)
        self._flushes_first = flushes_first(config)
        self._widths = [group.table_width for group in groups]
        lanes = [
            Lane(i, layer, group.block_size) for i, group in enumerate(groups) for layer in dict.fromkeys(group.layers)
        ]
        self._attention = [lane for lane in lanes if lane.layer.kind not in ("state", "draft")]
        self._drafters = [lane for lane in lanes if lane.layer.kind == "draft"]
        self._states = [
            States(memory, lane, config, checkpoint_alignment) for lane in lanes if lane.layer.kind == "state"
        ]
        cache = config.cache_config
        self._state_block = cache.mamba_block_size if self._states and cache.enable_prefix_caching else None
        """Without it, a state stays in the table's first column."""

    def execute(self, output: Any) -> Any:
        self._memory.step += 1
        self._connector.take(output)
        if self._flushes_first:
            self._connector.flush()
        self.counts["preemptions"] += len(output.preempted_req_ids or ())
        self.preempted.update(output.preempted_req_ids or ())
        for id in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
            self._rows.pop(id, None)
        self._add_requests(output)
        self._update_requests(output)
        self._encoder.update(output)
        rows = {id: self._prepare(id, n, output) for id, n in output.num_scheduled_tokens.items()}
        batch = list(rows.values())
        self._check_batch(batch, output)
        if self._state_block:
            move_to_the_steps_end(self._states, batch, self._state_block)
        if not self._flushes_first:
            self._connector.flush()
        if getattr(output, "has_sync_kv_loads", True):  # a release without the field starts all loads here
            self._connector.start_loads()
        self._connector.await_layers()
        self._forward(rows, output)
        result = call(
            ModelRunnerOutput,
            req_ids=list(rows),
            req_id_to_index={id: i for i, id in enumerate(rows)},
            sampled_token_ids=[row.text.tokens[row.n_known : row.n_known + row.n_sampled] for row in batch],
        )
        self._connector.start_loads()
        self._postprocess(batch, 0 if getattr(output, "skip_drafts", False) else output.num_spec_tokens_to_schedule)
        result.kv_connector_output = self._connector.post_forward()
        return result

    def take_draft_token_ids(self) -> Any:
        """The scheduler learns only how many there are [worker/gpu/spec_decode/utils.py: DraftTokensHandler]."""
        return DraftTokenIds(list(self._rows), [[-1] * row.n_proposed for row in self._rows.values()])

    def _add_requests(self, output: Any) -> None:
        for new in output.scheduled_new_reqs:
            tokens = list(new.prefill_token_ids or new.prompt_token_ids)
            row = self._add_row(new.req_id, len(tokens), new.num_computed_tokens)
            text, adapter = row.text, new.lora_request and new.lora_request.lora_name
            _require(tokens == text.tokens[: len(tokens)], "a request is sent with other tokens", row)
            _require(len(tokens) >= len(text.query.prompt), "a request is sent without all its prompt", row)
            _require(adapter == text.query.adapter, "a request is sent with another adapter", row)
            self._append(row, new.block_ids)

    def _add_row(self, id: str, n_tokens: int, n_computed: int) -> RunnerRow:
        text = self._memory.slots.completions[id]
        text.grow(n_tokens)
        self._rows[id] = row = RunnerRow(text, [[] for _ in self._widths], n_tokens, n_tokens, n_computed)
        row.column = (row.start - 1) // self._state_block if self._state_block else 0
        _require(len(self._rows) <= self._config.scheduler_config.max_num_seqs, "no request slot is free", row)
        return row

    def _update_requests(self, output: Any) -> None:
        """The first runner is not sent a preempted request anew, but told to resume it [worker/gpu_model_runner.py]."""
        cached, memory = output.scheduled_cached_reqs, self._memory
        for i, id in enumerate(cached.req_ids):
            n_computed = cached.num_computed_tokens[i]
            if id in getattr(cached, "resumed_req_ids", ()):
                n_prompt = len(memory.slots.completions[id].query.prompt)
                self._add_row(id, n_prompt + cached.num_output_tokens[i], n_computed)
            _require(id in self._rows, "a request runs that the runner does not have")
            row = self._rows[id]
            agrees = n_computed == row.start if row.start < row.n_prefill else n_computed >= row.start
            _require(agrees, "the scheduler's count of computed tokens is not the runner's", row)
            if cached.new_block_ids[i] is not None:
                self._append(row, cached.new_block_ids[i])
        for id in output.new_block_ids_to_zero or ():
            memory.zero(id)
        if copies := output.kv_cache_block_copies:  # [worker/utils.py: copy_kv_cache_blocks_inplace]
            _require({src for src, _ in copies}.isdisjoint(dst for _, dst in copies), "block copies are chained")
            self.counts["block copies"] += len(copies)
            for src, dst in copies:
                memory.copy(src, dst)

    def _append(self, row: RunnerRow, blocks: Sequence[list[int]]) -> None:
        """A table only grows: the runner is not told of blocks that are freed [worker/gpu/block_table.py]."""
        for table, new, width in zip(row.tables, blocks, self._widths, strict=True):
            table.extend(new)
            _require(len(table) <= width, "a block table outgrows its row", row)

    def _prepare(self, id: str, n_tokens: int, output: Any) -> RunnerRow:
        """Its inputs are more of its prefill, or its last token; and then its drafts [worker/gpu/input_batch.py]."""
        _require(id in self._rows, "a request runs that the runner does not have")
        row = self._rows[id]
        row.n_tokens, row.n_drafts = n_tokens, len(output.scheduled_spec_decode_tokens.get(id, ()))
        row.stop = row.start + n_tokens
        self.n_computed[id] += max(min(row.stop, len(row.text.query.prompt)) - row.start, 0)
        n_left = row.n_known - (row.stop - row.n_drafts)
        _require(row.n_tokens > row.n_drafts, "a request has fewer tokens than logits", row)
        _require(n_left >= 0, "a token is scheduled that the runner does not have", row)
        _require(not (n_left and row.n_drafts), "drafts are scheduled inside a prefill", row)
        _require(row.stop <= self._config.model_config.max_model_len, "a position is beyond max_model_len", row)
        most = min(row.n_drafts, row.n_proposed)
        row.n_sampled = 0 if n_left else 1 + (most and min(int(self._dice.random() * (most + 2)), most))
        row.n_kept = row.stop - row.n_drafts + max(row.n_sampled - 1, 0)
        row.text.grow(row.stop + 1)
        self.counts["rejected drafts"] += row.stop - row.n_kept
        self._encoder.gather(id, row)
        return row

    def _check_batch(self, batch: Sequence[RunnerRow], output: Any) -> None:
        n_tokens, lora = sum(row.n_tokens for row in batch), self._config.lora_config
        _require(n_tokens == output.total_num_scheduled_tokens, "the total of scheduled tokens is wrong")
        _require(n_tokens <= self._config.scheduler_config.max_num_batched_tokens, "a batch outgrows its buffers")
        adapters = {row.text.query.adapter for row in batch} - {None}
        n_slots = lora.max_loras if lora else 0
        _require(len(adapters) <= n_slots, "a batch has more adapters than slots")  # [../lora/worker_manager.py]

    def _forward(self, rows: dict[str, RunnerRow], output: Any) -> None:
        """A layer writes the whole batch's keys before it attends, but reads every state before it writes any."""
        batch = rows.values()
        for row in batch:
            computed = row.computed()
            for lane in self._attention:
                self._memory.write(row, lane, row.start, computed)
        for row in batch:
            for lane in self._attention:
                self._memory.attend(row, lane, row.n_kept)
            for states in self._states:
                states.read(row)
        for states in self._states:
            for id, row in rows.items():
                states.write(row, states.checkpoint(id, row, output))

    def _postprocess(self, batch: Sequence[RunnerRow], n_proposed: int) -> None:
        for row in batch:
            row.n_accepted, row.n_proposed = max(row.n_sampled, 1), n_proposed
        if self._state_block:
            save_crossed_edges(self._states, batch, self._state_block)
        for lane in self._drafters:
            self._propose(batch, lane)
        for row in batch:
            row.start, row.n_known = row.n_kept, row.n_known + row.n_sampled

    def _propose(self, batch: Sequence[RunnerRow], lane: Lane) -> None:
        """EAGLE's keys at a position are of the next token. A draft model's are not, and it takes one position more.
        Both then write their drafts' keys [worker/gpu/spec_decode/{target_dependent,standalone}_ar/speculator.py]."""
        shift, end = int(self._config.speculative_config.method == "eagle"), self._config.model_config.max_model_len
        for row in batch:
            stop = min(max(row.stop, row.n_kept + row.n_proposed - 1) + 1 - shift, end)
            kept = row.text.fingerprints[row.start + shift : row.n_kept + shift]
            self._memory.write(row, lane, row.start, kept + [SCRATCH] * (stop - row.n_kept))
        for row in batch:
            self._memory.attend(row, lane, row.n_kept, shift)


def _require(condition: bool, breach: str, row: RunnerRow | None = None) -> None:
    """The real runner would raise, or compute from garbage."""
    if not condition:
        raise Breach(breach, "", row.text.query.id if row else None)
