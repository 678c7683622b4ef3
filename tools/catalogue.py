"""Writes findings/ and known/ from the targets' catalogues."""

import pkgutil
import shutil
import tomllib
from pathlib import Path

import tomlkit

from kvcheck.protocols.declarations import declared

ROOT = Path(__file__).parents[1]
FOLDERS = ("findings", "known")
FILE_NAMES = {"llama-cpp-python-0.3.38": "newest"}
NOTICE = "Made from the catalogue by `tools/run catalogue`."
DETAILS = {"affects": "Affects", "steps": "Steps", "effect": "Effect"}


def catalogues():
    """By the name of each built-in target: its declarations, and its faults by their places in its folder."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for name, reference in project["entry-points"]["kvcheck.targets"].items():  # an install may be older than these
        if folder := (declarations := declared(pkgutil.resolve_name(reference))).catalogue:
            paths = sorted(folder.rglob("*.toml"), key=lambda path: path.stem)
            places = [path.relative_to(folder).with_suffix(".json").as_posix() for path in paths]
            faults = [tomllib.loads(path.read_text(encoding="utf-8")) for path in paths]
            yield name, declarations, dict(zip(places, faults, strict=True))


def files():
    """The text of each, by its path."""
    texts, owners = {}, {}
    for target, declarations, faults in catalogues():
        if (owner := owners.setdefault(declarations.catalogue, target)) == target:  # those that share it share its page
            texts |= {f"findings/{target}/{place}": fault["case"] for place, fault in faults.items()}
            texts[f"findings/{target}/README.md"] = page(target, declarations, faults)
        shown = {place: fault for place, fault in faults.items() if target in fault.get("shown_by", [target])}
        for version in declarations.releases:
            texts[f"known/{target}-{FILE_NAMES.get(version, version)}.toml"] = known_file(target, version, shown, owner)
    return texts


def page(target, declarations, faults):
    latest, source = declarations.releases[-1], declarations.catalogue.relative_to(ROOT).as_posix()
    sections = {
        f"In {latest}": {place: fault for place, fault in faults.items() if latest in fault["versions"]},
        f"Fixed by {latest}": {place: fault for place, fault in faults.items() if latest not in fault["versions"]},
    }
    parts = [
        f"# Faults found in {target}",
        f"{NOTICE} To change one, edit [its file](../../{source}).",
        "A number under *Effect* is the [error](../../docs/how-it-works.md#tolerance), where rounding is below 2e-5. "
        "*Fails in* has the versions in which we have seen it; not all were tried on older ones.",
    ]
    for heading, listed in sections.items():
        parts += [f"## {heading}"] if listed else []
        for place, fault in listed.items():
            facts = {name: fault[key] for key, name in DETAILS.items() if key in fault}
            facts |= {"Only on": ", ".join(fault["backend"])} if "backend" in fault else {}
            facts |= {"Shown by": ", ".join(f"`{each}`" for each in fault["shown_by"])} if "shown_by" in fault else {}
            facts |= {"Fails in": ", ".join(fault["versions"]), "Case": f"[`{Path(place).name}`]({place})"}
            parts += [f"### {fault['title']}", fault["cause"], "\n".join(f"- {k}: {v}" for k, v in facts.items())]
    return "\n\n".join(parts) + "\n"


def known_file(target, version, faults, owner):
    parts = [f"# Faults of {target} {version}. findings/{owner}/README.md describes each.\n# {NOTICE}\nformat = 1\n"]
    for place, fault in faults.items():
        for pattern in fault["pattern"]:
            if version in pattern.get("versions", fault["versions"]) and pattern.get("target", target) == target:
                entry = {"target": target, "version": version, "arch": "*", **pattern, "reason": f"{fault['title']}."}
                entry.pop("versions", None)
                entry |= {"backend": fault["backend"]} if "backend" in fault else {}
                entry["case"] = entry.pop("case", f"../findings/{owner}/{place}").strip()
                entry = {key: value for key, value in entry.items() if value != ""}
                if "when" in entry:
                    entry["when"] = tomlkit.inline_table()
                    entry["when"].update(pattern["when"])
                parts.append(f"[[finding]]\n{tomlkit.dumps(entry)}")
    return "\n".join(parts)


def main():
    texts = files()
    for folder in FOLDERS:
        shutil.rmtree(ROOT / folder, ignore_errors=True)
    for path, text in texts.items():
        (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / path).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
