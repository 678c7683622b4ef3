"""What a level of testing brings: a generator, a checker, and a few aids. All that is above this file is shared."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvcheck.cases import request_shortcuts, shortcuts, thresholds
from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import OPS
from kvcheck.cases.outcome import Outcome
from kvcheck.cases.picture import Picture
from kvcheck.cases.requests import Request
from kvcheck.explain.pictures import pictures
from kvcheck.explain.timelines import timelines
from kvcheck.generate.choices import Choices
from kvcheck.generate.controls import memory_controls, serving_controls
from kvcheck.generate.memory_cases import draw_case
from kvcheck.generate.memory_tours import lay_out_memory, memory_tours
from kvcheck.generate.recipe import Recipe
from kvcheck.generate.serving_cases import draw_serving_case
from kvcheck.generate.serving_tours import lay_out_serving, serving_tours
from kvcheck.generate.tours import Layout, Tour
from kvcheck.oracle.choice import OracleKind
from kvcheck.protocols import serving_setup
from kvcheck.protocols.serving import SERVING_METHODS, ServingTarget
from kvcheck.protocols.setup import blank_case, suited, with_settings
from kvcheck.running.calibration import calibrated
from kvcheck.running.guard import Watcher
from kvcheck.running.memory import MemoryTrial
from kvcheck.running.owners import require_the_engines
from kvcheck.running.serving import HITS, REQUESTS, ServingTrial
from kvcheck.running.states import possible_states
from kvcheck.running.trial import Trial


@dataclass(frozen=True)
class Survey:
    """What can be known of a search before any case runs."""

    blank: Case
    """With no operations, and only the settings that are not drawn."""
    states: Sequence[str]
    """Those that a case can reach."""
    calls: Collection[str]
    """The names of the operations that the target has, and of its calls and options that no case uses."""
    options: Mapping[str, Sequence[Any]]
    """The values that are drawn."""
    quirks: tuple[str, ...] = ()
    essential: tuple[str, ...] = ()
    """The states without which a run shows too little."""
    oracle: OracleKind | None = None
    """Where the target settles that, whatever the model."""
    is_slow: bool = False


@dataclass(frozen=True, kw_only=True)
class Level:
    """The first argument of a function that takes `Any` is a target of this level."""

    name: str
    survey: Callable[[Any, Recipe], Survey]
    """Raises if the architecture or a fixed value is not valid."""
    draw: Callable[[Any, Recipe, Choices], Case]
    tours: Callable[[Any, Case, Mapping[str, Any]], Iterable[Tour]]
    """The short cases, given the survey's blank case and the fixed settings."""
    lay_out: Callable[[Any, Tour], Layout]
    trial: Callable[..., Trial]
    shortcuts: Sequence[Callable[[Case], Iterable[Case]]]
    """Ways to shrink a case, beyond those that any operation offers."""
    openers: Sequence[Callable[[Case], Iterable[Case]]] = ()
    """The same, to be tried before all others."""
    cost: Callable[[Case], tuple[int, ...]] = lambda case: ()
    """What shrinking lessens, ahead of the number of operations."""
    detour: Callable[[Case, Outcome], Case] = lambda case, outcome: case
    """What else of a failing case can be checked, where the failure's pattern names nothing to leave out."""
    is_dear_to_shrink: bool = False
    """Whether shrinking takes so long that it is not done for a failure which shows its known cause as it stands."""
    with_settings: Callable[[Any, Case, Mapping[str, Any]], Case]
    options_of: Callable[[Any, Case], Mapping[str, Any]] = lambda target, case: vars(case.context)
    """With their defaults."""
    pictures: Callable[[Case, Outcome], Iterable[Picture]]
    """One for each step."""
    controls: Callable[[Any, Case], Iterable[Case]]
    """On the model and options of a case."""
    simplest: Operation
    """The least that a case can do."""

    def run(self, target: Any, case: Case, *, explain: bool, watch: Watcher) -> Outcome:
        """In this process. `explain` asks for an explanation of wrong logits."""
        trial = self.trial(target, case, explain=explain, watch=watch)
        outcome = calibrated(trial)
        if outcome.failure:
            require_the_engines(trial, outcome.failure)
        return outcome


def _survey_memory(target: Any, recipe: Recipe) -> Survey:
    blank = blank_case(target, recipe.arch, recipe.fixed)
    model = blank.build_model()
    capabilities = target.capabilities(model, blank.context)
    calls = (*(name for name in OPS if name in capabilities.ops), *capabilities.untried)
    quirks = tuple(rule.text for rule in capabilities.quirks)
    return Survey(
        blank, possible_states(model.memory_spec), calls, target.capabilities(model, ContextOptions()).options, quirks
    )


MEMORY = Level(
    name="memory",
    survey=_survey_memory,
    draw=draw_case,
    tours=memory_tours,
    lay_out=lay_out_memory,
    trial=MemoryTrial,
    openers=(thresholds.fewer_repeats, thresholds.shorter_prompts, thresholds.smaller_crowds),
    shortcuts=(shortcuts.without_detours, shortcuts.fewer_tokens, shortcuts.merged_decodes, thresholds.lower_numbers),
    with_settings=with_settings,
    pictures=pictures,
    controls=memory_controls,
    simplest=Decode((Feed((0,), (1,)),)),
)


def _survey_serving(target: ServingTarget, recipe: Recipe) -> Survey:
    blank = serving_setup.blank_case(target, recipe.arch, recipe.fixed)
    features = target.features(blank.build_model(), serving_setup.options_of(target, blank))
    states, options = (REQUESTS, *features.events), target.options(blank.build_model())
    calls, oracle = (
        ("request", "abort", *features.actions, *features.untried),
        OracleKind.WORKER if features.as_worker else None,
    )
    return Survey(blank, states, calls, options, essential=(HITS,), oracle=oracle, is_slow=features.is_slow)


SERVING = Level(
    name="serving",
    survey=_survey_serving,
    draw=draw_serving_case,
    tours=serving_tours,
    lay_out=lay_out_serving,
    trial=ServingTrial,
    openers=(request_shortcuts.one_at_a_time, request_shortcuts.fewer_requests),
    shortcuts=(request_shortcuts.plainer_requests, request_shortcuts.lower_lengths, request_shortcuts.shorter_prompts),
    cost=request_shortcuts.cost,
    is_dear_to_shrink=True,
    detour=request_shortcuts.without_the_failing,
    with_settings=serving_setup.with_settings,
    options_of=serving_setup.options_of,
    pictures=timelines,
    controls=serving_controls,
    simplest=Request("a", (1,)),
)


def level_of(target: object) -> Level:
    """Of a target, or of its class."""
    return SERVING if all(hasattr(target, method) for method in SERVING_METHODS) else MEMORY


def option_names(target: Any, case: Case) -> list[str]:
    """Those that the target has for the case's model."""
    return [*level_of(target).options_of(target, suited(replace(case, context=type(case.context)()), target))]


def with_only(case: Case, options: Collection[str]) -> Case:
    kept = {name: value for name, value in case.context.changed().items() if name in options}
    return replace(case, context=type(case.context)(**kept))
