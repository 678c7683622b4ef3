"""Prints the public interface: one line for each name, member and command-line flag."""

import dataclasses
import enum
import inspect

import typer.main

import kvcheck
import kvengine
import kvengine.ext
from kvcheck.cli import app


def parameters(function):
    def one(parameter):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        plain = isinstance(parameter.default, int | float | str | None)
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if plain else "=..."
        return f"{stars}{parameter.name}{default}{' (keyword)' * (parameter.kind is parameter.KEYWORD_ONLY)}"

    return f"({', '.join(map(one, inspect.signature(function).parameters.values()))})"


def describe(path, value):
    if not inspect.isclass(value):
        yield path + (parameters(value) if inspect.isfunction(inspect.unwrap(value)) else "")
        return
    own = [base for base in value.__mro__ if base.__module__.startswith(("kvengine", "kvcheck"))]
    plain = issubclass(value, enum.Enum | Exception) or getattr(value, "_is_protocol", False) or not own
    yield path + ("" if plain else parameters(value))
    fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    for name in sorted({name for base in own for name in vars(base) if not name.startswith("_")} - fields):
        member = getattr(value, name)
        yield f"{path}.{name}{parameters(member) if inspect.isroutine(member) and callable(member) else ''}"


def interface():
    for module in (kvengine, kvengine.ext, kvcheck):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"kvcheck {name} {flag}" for parameter in command.params for flag in parameter.opts)


if __name__ == "__main__":
    print("\n".join(interface()))
