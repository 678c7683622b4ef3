"""What `kvcheck reuse` has measured, as text and as a page."""

from collections.abc import Iterator
from html import escape

from kvcheck.errors import printable
from kvcheck.report.columns import aligned
from kvcheck.report.html import page
from kvcheck.report.text import describe_setup
from kvcheck.report.wording import in_words
from kvcheck.running.playing import Played, Turn
from kvcheck.search.reuse import Measurement

_STYLE = """
.turn { display: flex; align-items: center; gap: .6rem; font-size: 13px; margin: 2px 0 }
.turn small { width: 9rem; flex: none } .bar { display: flex; flex: 1; height: 16px }
.reused { background: var(--held) } .again { background: var(--bad) } .fresh { background: #8885 }
.swatch { display: inline-block; width: 1em; height: 1em; vertical-align: -.15em; margin-left: 1em }
h2 { margin-top: 1.5rem; padding-top: 1rem; font-size: 1.05rem }
"""
_PARTS = {"reused": "reused", "again": "computed again", "fresh": "new"}


def as_text(measurement: Measurement) -> str:
    rows = [("conversation", "reused, of the ideal")]
    rows += [(name, _share(played)) for name, played in measurement.played.items()]
    table = [f"  {line}" for line in aligned(rows).splitlines()]
    return printable("\n".join((*_heading(measurement), "", *table, "", *_advice(measurement))))


def as_html(measurement: Measurement) -> str:
    title, sizes = _heading(measurement)
    longest = max((turn.n_prompt for played in measurement.played.values() for turn in played.turns), default=1)
    key = "".join(f'<span class="swatch {part}"></span> {words}' for part, words in _PARTS.items())
    body = [f"<h1>{escape(title)}</h1>", *(f"<p>{escape(line)}</p>" for line in (sizes, *_advice(measurement)))]
    body.append(f"<p>Each bar is one request's prompt:{key}</p>")
    for name, played in measurement.played.items():
        body += [f"<h2>{escape(f'{name}: {_share(played)}')}</h2>", *(_bar(turn, longest) for turn in played.turns)]
    return page(f"kvcheck reuse: {measurement.subject}", "\n".join(body), _STYLE)


def _heading(measurement: Measurement) -> tuple[str, str]:
    sizes = measurement.sizes
    return (
        f"{measurement.subject}, on {describe_setup(measurement.case)}",
        f"The system prompt has {sizes.system:,} tokens, a question {sizes.question}, and an answer {sizes.answer}.",
    )


def _share(played: Played) -> str:
    return f"{played.share:.0%}" if played.turns else f"not measured: {played.trouble}"


def _advice(measurement: Measurement) -> Iterator[str]:
    if not measurement.weak:
        if all(played.turns for played in measurement.played.values()):
            yield "Nothing is lost that an option could bring back."
        return
    for lever in measurement.helpful():
        shares = [f"{name} ({share:.0%})" for name, share in measurement.changes(lever).items()]
        yield f"With {lever}: {in_words(shares)}."
    if n_untried := measurement.n_levers - len(measurement.with_levers):
        yield f"There was no time for {n_untried} of the {measurement.n_levers} options. Raise --time."
    elif not measurement.n_levers:
        yield "kvcheck does not start this server, or knows no option of its cache, so it has tried none."
    elif not measurement.helpful():
        yield "No option that was tried helps."


def _bar(turn: Turn, longest: int) -> str:
    n_again = max(turn.n_ideal - turn.n_reused, 0)
    counts = dict(zip(_PARTS, (turn.n_reused, n_again, turn.n_prompt - turn.n_reused - n_again), strict=True))
    parts = "".join(
        f'<span class="{part}" style="width: {n / longest:.2%}" title="{n:,} {_PARTS[part]}"></span>'
        for part, n in counts.items()
    )
    return (
        f'<div class="turn"><small>{turn.n_reused:,} of {turn.n_prompt:,}</small><div class="bar">{parts}</div></div>'
    )
