"""A server that kvcheck neither starts nor stops."""

import http.client
import json
from collections.abc import Sequence

from kvcheck import Stuck, UsageError
from kvcheck.ext import Denied, Endpoint

BROKEN = (OSError, Stuck, http.client.HTTPException)


class Remote(Endpoint):
    """If it dies, no case can be replayed, and whatever failed is put down to that."""

    def __init__(self, url: str, model: str, without: Sequence[str], route: str) -> None:
        super().__init__(url, model, without, route)
        self._url = url

    def close(self) -> None:
        super().close()
        list_models(self._url, f"the server at {self._url} is gone, and its own log may say why")


def list_models(url: str, if_silent: str) -> list[str]:
    try:
        status, text = Endpoint(url, "").list_models()
    except Denied as denial:
        raise UsageError(str(denial)) from None
    except (*BROKEN, ValueError) as error:
        raise UsageError(f"{if_silent}: {error}") from None
    try:
        return [each["id"] for each in json.loads(text)["data"]]
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{url}/models gave no list of models, but {status} {text[:200]}") from None
