"""mlx-lm's server as a target. The library is imported when the first case runs."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck import AnyModel, Arithmetic, Case, Features, Outcome, Server, tiny_model
from kvcheck.ext import Options, Promise, Reproducer, Source, draft_model, options_of
from kvcheck.targets.mlx_lm.session import dialect_for
from kvcheck.targets.mlx_lm.target import REQUIRED, MlxLm, loaded
from kvengine import Model

_SETUP = """\
from pathlib import Path

from mlx_lm.utils import load_model, load_tokenizer

folder = Path("model")
{load}
draft = load_model(Path("draft"))[0] if {drafts} else None
"""


class MlxServerTarget(MlxLm):
    name = "mlx-lm-server"
    catalogue = Path(__file__).with_name("server_faults")
    examples = 5
    replaces = ("the tokenizer", "the model provider", "the generator's wait for requests")

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        drafts = isinstance(model, Model) and not model.memory_spec.states  # it refuses to draft for a state
        return {
            "n_ctx": (48,),  # it has no limit of its own: this only bounds the requests that are drawn
            "prompt_cache_size": (10, 1, 2, 3),
            "prompt_cache_bytes": (None, None, None, 300_000),
            "prefill_step_size": (2048, 2048, 4, 8),
            "decode_concurrency": (32, 32, 1, 2),
            "prompt_concurrency": (8, 8, 1, 2),
            "n_draft": (0, 0, 0, 0, 1, 3) if drafts else (0,),
        }

    def far_options(self, model: AnyModel, n_tokens: int, n_requests: int) -> Mapping[str, Sequence[Any]]:
        return {"n_ctx": (n_tokens,), "prefill_step_size": (2048, 512, 256), "decode_concurrency": (32, 64)}

    def features(self, model: AnyModel, options: Options) -> Features:
        return Features(
            capacity=options["n_ctx"],
            fields=("seed",),
            edges=(options["prefill_step_size"],),
            events=("hits", "evictions"),
            promises=[Promise("it keeps its latest answers", functools.partial(_promised, model, options))],
            levers={"prompt_cache_size": (64,), "prompt_cache_bytes": (None,), "n_draft": (0,)},
            arithmetic=Arithmetic(f32_angles=True),
            hparams=REQUIRED.get(model.arch, {}),
        )

    def start(self, model: AnyModel, options: Options) -> Server:
        self._import()
        from kvcheck.targets.mlx_lm.server import MlxServer

        draft = loaded(draft_model(model), self.backend) if options["n_draft"] and isinstance(model, Model) else None
        return MlxServer(loaded(model, self.backend), draft, _tokenizer(model.n_vocab), options)

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        from kvcheck.targets.mlx_lm import server

        model, options = case.build_model(), options_of(self, case)
        dialect, drafts = dialect_for(model, self.backend), bool(options["n_draft"]) and isinstance(model, Model)
        if not (folder / "model").exists():
            dialect.save(model, folder / "model")
            if drafts:
                dialect.save(draft_model(model), folder / "draft")
        setup = _SETUP.format(load=dialect.load, drafts=drafts)
        start = f"MlxServer(model, draft, load_tokenizer(folder), {options})"
        title, uncached = f"Written for mlx-lm {self.version}.", "cacheless(model, text)"
        program = Reproducer(title=title, modules=(server,), setup=setup, start=start, uncached=uncached)
        return program.write(outcome, folder)


def _promised(model: AnyModel, options: Options, source: Source) -> int:
    """`LRUPromptCache` has an entry for each request's whole text. It trims one only if no layer has lost a token."""
    is_kept = options["prompt_cache_bytes"] is None and len(source.since) < options["prompt_cache_size"]
    if not is_kept or any(each.aborted for each in source.all_requests):  # one of those may be filed at any time
        return 0
    text, prompt = source.earlier.text(), source.query.prompt
    goes_on = len(prompt) > len(text) and prompt[: len(text)] == text
    return source.n_shared if goes_on or model.memory_spec.kind == "kv" else 0


@functools.lru_cache(maxsize=4)
def _tokenizer(n_vocab: int) -> Any:
    """The server spells every token, though nothing reads the spelling."""
    from mlx_lm.utils import load_tokenizer

    with tempfile.TemporaryDirectory() as folder:
        tiny_model("llama", n_vocab=max(n_vocab, 288)).save(Path(folder, "model"))
        return load_tokenizer(Path(folder, "model"))
