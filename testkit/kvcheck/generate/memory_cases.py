"""Drawing a memory case, by stepping the history. No arithmetic is done."""

from collections.abc import Sequence
from dataclasses import replace

from kvcheck.cases.case import Case, ContextOptions, split_settings
from kvcheck.cases.ops import Load, Op, Relay, SeqKeep
from kvcheck.errors import UsageError
from kvcheck.generate.choices import Choices
from kvcheck.generate.far import Openings, Reach, draw_reach
from kvcheck.generate.images import Images
from kvcheck.generate.moves import FEW, Scale
from kvcheck.generate.recipe import Recipe
from kvcheck.generate.workloads import ALL_EDITS, EDITS, TOUR, Move, Workloads
from kvcheck.models.building import hparam_draws
from kvcheck.oracle.contract import Reason, judge
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import MOST_SHIFTS
from kvcheck.protocols.memory import Capabilities, Target
from kvcheck.protocols.setup import blank_case, option_draws, sizes_to_take
from kvengine import ModelError, OptionError


def draw_case(target: Target, recipe: Recipe, choices: Choices) -> Case:
    """It stays inside the target's preconditions."""
    case = draw_setup(target, recipe, choices)
    reach = draw_reach(target, _blank(target, recipe), case, recipe.fixed, choices)
    case = reach.case if reach else case
    history = History.empty(case.build_model(), case.memory_options)
    capabilities = target.capabilities(history.model, case.memory_options)
    moves = MoveList(history, capabilities, recipe.strict)
    if reach:
        moves.go_far(reach, choices)
        return replace(case, ops=tuple(moves.ops))
    # Swarm testing: a case with only some kinds of edit piles them up, and gets where an even mix does not.
    swarm = [move for move, weight in EDITS if not choices.one_in(2) for _ in range(weight)]
    choices.repeat(recipe.length, lambda each: moves.draw(each, swarm))
    return replace(case, ops=tuple(moves.ops))


def draw_setup(target: Target, recipe: Recipe, choices: Choices) -> Case:
    """The model and the options, with no operations."""
    blank = _blank(target, recipe)
    drawn = {
        name: choices.pick(values[1:])
        for name, values in hparam_draws(blank.build_model()).items()
        if choices.one_in(3)
    }
    try:
        model = (case := replace(blank, model={**drawn, **blank.model})).build_model()
    except ModelError:  # the drawn values do not suit the given ones
        model = (case := blank).build_model()
    given = split_settings(recipe.fixed)[1]
    menu = option_draws(target, model)
    if sizes := sizes_to_take(model, given, menu):
        menu = option_draws(target, (case := replace(case, model={**sizes, **case.model})).build_model())
    options = {name: choices.pick(values) for name, values in menu.items()}
    try:
        return replace(case, context=ContextOptions(**options | given))
    except OptionError as error:
        if not given:
            raise UsageError(f"in the adapter's Capabilities(options=...): {error}") from None
        return case  # the drawn values do not suit the given ones


def _blank(target: Target, recipe: Recipe) -> Case:
    return replace(blank_case(target, recipe.arch, recipe.fixed), strict=recipe.strict, self_replay=recipe.self_replay)


class MoveList:
    """Operations that follow on from a history."""

    def __init__(self, history: History, capabilities: Capabilities, strict: bool) -> None:
        self.ops: list[Op] = []
        self.history, self._capabilities, self._strict = history, capabilities, strict

    def draw(self, choices: Choices, edits: Sequence[Move] = ALL_EDITS) -> None:
        move: Move = Workloads.decode
        # As likely as a pick from `edits`, but it keeps its meaning while Hypothesis shrinks the choice of those.
        if choices.below(5) >= 2 and edits and self.history.live():
            move = pick if (pick := choices.pick(ALL_EDITS)) in edits else choices.pick(edits)
        has_images = self._capabilities.images and self.history.model.memory_spec.patch_width
        is_image = has_images and choices.one_in(6)
        self._offer(Images(self.history, choices).image() if is_image else move(Workloads(self.history, choices)))

    def go_far(self, reach: Reach, choices: Choices) -> None:
        """The opening, and then a tour of the edits. One that would undo most of the opening waits for the end."""
        self._offer(reach.opening(Openings(self.history, choices, reach.scale)))
        extent, later = self._extent(), []
        for move in choices.shuffled([*TOUR, *(choices.pick(ALL_EDITS) for _ in range(3))]):
            mark = self.mark()
            self._edit_and_look(move, choices, reach.scale)
            if any(2 * now < then for now, then in zip(self._extent(), extent, strict=True)):
                self.back_to(mark)
                later.append(move)
        for move in (Workloads.second_prompt, *later):
            self._edit_and_look(move, choices, reach.scale)
        if len(self.history.live()) > FEW:  # and it saves probing each
            self._offer([SeqKeep(self.history.live()[-1])])

    def _edit_and_look(self, move: Move, choices: Choices, scale: Scale) -> None:
        ops = move(Workloads(self.history, choices, scale))
        self._offer(ops)
        edited = [seq for seq in ops[-1].ids() if 0 <= seq < len(self.history.seqs)][-FEW:] if ops else []
        self._offer(Workloads(self.history, choices, scale).look(edited or self.history.live()[-1:]))

    def _extent(self) -> tuple[int, int, int]:
        seqs = self.history.seqs
        return max(len(s.entries) for s in seqs), max(s.next_pos for s in seqs), max(len(self.history.live()) - FEW, 0)

    def mark(self) -> tuple[History, int]:
        return self.history, len(self.ops)

    def back_to(self, mark: tuple[History, int]) -> None:
        self.history, n_ops = mark
        del self.ops[n_ops:]

    def offer_all(self, ops: Sequence[Op]) -> bool:
        """Take them only if every one may be sent."""
        mark = self.mark()
        if all(map(self._take, ops)):
            return True
        self.back_to(mark)
        return False

    def _offer(self, ops: Sequence[Op]) -> None:
        """Take those that may be sent."""
        for op in ops:
            self._take(op)

    def _take(self, op: Op) -> bool:
        if isinstance(op, Load | Relay) and op.slot not in self.history.slots:
            return False
        ruling = judge(self.history, op)
        rounds = self.history.options.coarsest_type != "f32"
        overworn = rounds and any(sequence.n_shifts > MOST_SHIFTS for sequence in ruling.after.seqs)
        if overworn or self._capabilities.objection(self.history, op, ruling, strict=self._strict):
            return False
        self.ops.append(op)
        if ruling.reason not in (Reason.NO_ROOM, Reason.DEEP_REWIND):  # a guess; if wrong, later steps aim worse
            self.history = ruling.after
        return True
