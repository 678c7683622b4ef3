"""An endpoint as a target. kvcheck neither starts nor stops it, and sends nothing anywhere else."""

import http.client
import json
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome
from kvcheck.errors import Unsupported, UsageError
from kvcheck.models.catalogue import AnyModel
from kvcheck.models.served import ServedModel
from kvcheck.oracle.tolerance import Arithmetic
from kvcheck.targets.openai import endpoint
from kvcheck.targets.serving import streams
from kvcheck.targets.serving.client import Stuck
from kvcheck.targets.serving.protocol import Features, Options
from kvcheck.targets.serving.reproducer import Script, asked_of
from kvengine.ext import unknown


class OpenAiTarget:
    name = "openai"
    examples = 8

    def __init__(self, backend: str = "cpu", url: str | None = None) -> None:
        if url is None:
            raise UsageError("--target openai needs the --url of a server that you run, up to and including /v1")
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise UsageError("--url must start with http:// or https:// and a host; a key goes in KVCHECK_API_KEY")
        self._url = url
        self._served = self._list_models(UsageError)

    def options(self, model: AnyModel) -> Mapping[str, Sequence[Any]]:
        """Nothing is drawn. They say what the server was started with."""
        return {"n_ctx": (96,), "block_size": (16,), "cache_type": ("f16",)}

    def features(self, model: AnyModel, options: Options) -> Features:
        self._name(model)
        return Features(
            capacity=options["n_ctx"],
            fields=("seed", "cache"),
            edges=(options["block_size"],),
            fresh=False,
            arithmetic=Arithmetic(options["cache_type"], f32_angles=True),
        )

    def start(self, model: AnyModel, options: Options) -> endpoint.Endpoint:
        self._list_models(Unsupported)
        return endpoint.Endpoint(self._url, self._name(model))

    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        start = f"Endpoint({self._url!r}, {self._name(case.build_model())!r})"
        return Script("Written for a running server.", (streams, endpoint), asked_of(start), start).write(
            outcome, folder
        )

    def _name(self, model: AnyModel) -> str:
        """The server's name for the model."""
        if isinstance(model, ServedModel):
            if model.name not in self._served:
                raise UsageError(
                    f"--model is not a path here. At {self._url}: {unknown('model', model.name, self._served)}"
                )
            return model.name
        if (path := getattr(model, "path", None)) is None:
            raise UsageError(f"--target openai needs --model: the served model's path, or one of {self._served}")
        alike = [name for name in self._served if Path(name).name == Path(path).name] or self._served
        if len(alike) != 1:
            raise UsageError(f"{self._url} serves {self._served}, and it is not clear which of them is {path}")
        return alike[0]

    def _list_models(self, complaint: type[UsageError]) -> list[str]:
        try:
            status, text = endpoint.Endpoint(self._url, "").list_models()
        except (OSError, ValueError, Stuck, http.client.HTTPException) as error:
            raise complaint(f"{self._url} does not answer: {error}") from None
        try:
            return [each["id"] for each in json.loads(text)["data"]]
        except (ValueError, LookupError, TypeError):
            raise complaint(f"{self._url}/models gave no list of models, but {status} {text[:200]}") from None
