"""The cases of a run, for scripts that run them in their own way."""

from kvcheck.generate.choices import SeededChoices
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of


def drawn_case(target, arch, seed, index, **recipe):
    return level_of(target).draw(target, Recipe(arch, **recipe), SeededChoices(seed, index))
