"""An endpoint that somebody else runs."""

from kvcheck.targets.openai.target import OpenAiTarget

__all__ = ["OpenAiTarget"]
