"""What `run` searches: architectures by name or pattern, or models by path."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from kvcheck.cases.case import split_settings
from kvcheck.errors import UsageError
from kvcheck.generate.recipe import Recipe
from kvcheck.models.building import arch_like, arch_of
from kvcheck.models.names import every_name
from kvcheck.models.promoted import name_for
from kvcheck.models.served import SERVED
from kvcheck.protocols.declarations import declared
from kvcheck.protocols.memory import Target
from kvcheck.search.sweep import Subject

ONE_OF_EACH_KIND = ("llama", "gemma3", "deepseek32", "qwen3vl", "mamba2", "granitehybrid")
ALL = "all"


def subjects(words: Sequence[str], recipe: Recipe, target: Target) -> dict[str, Subject]:
    """By the names of their rows. `recipe` has everything but the architecture."""
    build, fixed = declared(target).build, recipe.fixed
    if "path" in fixed and (models := _models_in(folder := Path(fixed["path"]))):
        return _of_folder(folder, models, words, recipe)
    if SERVED in fixed:
        names = dict.fromkeys([SERVED], True)
    elif "path" in fixed or "like" in fixed:
        own = arch_of(Path(fixed["path"])) if "path" in fixed else arch_like(Path(fixed["like"]), build)
        names = dict.fromkeys([own if _is_pattern(word) else word for word in words] or [own], True)
    else:
        names = {}
        for word in words or ONE_OF_EACH_KIND:
            if not _is_pattern(word):
                names[name_for(word, split_settings(fixed)[0], declared(target).model_format, build)] = True
            elif matching := [
                name for name in every_name(declared(target).model_format, build) if _matches(name, word)
            ]:
                names |= {name: False for name in matching if name not in names}
            else:
                raise UsageError(f"no architecture of {target.name} matches {word!r}; `kvcheck list` shows them")
    return {name: Subject(replace(recipe, arch=name), is_named) for name, is_named in names.items()}


def _is_pattern(word: str) -> bool:
    return word.lower() == ALL or any(sign in word for sign in "*?[")


def _matches(name: str, word: str) -> bool:
    return word.lower() == ALL or fnmatchcase(name.lower(), word.lower())


def _models_in(folder: Path) -> list[Path]:
    """Nothing, for a path that is one model."""
    if not folder.is_dir() or (folder / "config.json").exists():
        return []
    paths = [*folder.rglob("*.gguf"), *(config.parent for config in folder.rglob("config.json"))]
    if not (paths := [path for path in paths if not path.name.startswith(".")]):
        raise UsageError(f"{folder} holds no model: no .gguf file, and no config.json")
    return sorted(paths)


def _of_folder(folder: Path, models: Sequence[Path], words: Sequence[str], recipe: Recipe) -> dict[str, Subject]:
    found = {}
    for path in models:
        arch = arch_of(path, default="unknown")  # the search will say what is wrong with the file
        if not words or any(_matches(arch, word) for word in words):
            fixed = {**recipe.fixed, "path": str(path)}
            found[path.relative_to(folder).as_posix()] = Subject(replace(recipe, arch=arch, fixed=fixed))
    if not found:
        raise UsageError(f"no model in {folder} is of {' or '.join(words)}")
    return found
