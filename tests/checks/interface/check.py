"""Fails if the public interface breaks what snapshot/ promises. Additions pass.

Each public module is written out as a stub, with inherited members in place and no private name, so
that code may move freely. griffe compares the stubs. Nothing is imported.
"""

import argparse
import contextlib
import re
import sys
from pathlib import Path

import griffe

HERE = Path(__file__).resolve().parent
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_KIND = griffe.ParameterKind
_NOT_FOR_CALLERS = {"__del__", "__slots__", "__post_init__", "__reduce__", "__reduce_ex__"}


def stubs(source):
    """The text for each public module's name."""
    loader = griffe.GriffeLoader(search_paths=[source], allow_inspection=False)
    package = loader.load("peerlane")
    loader.resolve_aliases(implicit=True, external=False)
    # The package itself has its names only once one is asked for.
    modules = {"peerlane": package["_public"]} | {each.path: each for each in _below(package)}
    exported = {
        path: {name: _target(module[name]) for name in sorted(map(str, module.exports))}
        for path, module in modules.items()
        if module.exports
    }
    names = {each.path: name for members in exported.values() for name, each in members.items()}
    return {
        path: "".join(f"{line}\n" for pair in members.items() for line in _lines(*pair, names))
        for path, members in exported.items()
    }


def breaks(old, new):
    for path, text in old.items():
        if path not in new:
            yield f"{path}: Public module was removed"
            continue
        before, after = _read(text), _read(new[path])
        for breakage in griffe.find_breaking_changes(before, after):
            yield f"{path}: {_COLOUR.sub('', breakage.explain()).partition(': ')[2]}"
        yield from (f"{path}: {each.removeprefix('stub.')}" for each in _overlooked(before, after))


def _read(stub):
    module = griffe.visit("stub", Path("stub"), stub)
    griffe.ModulesCollection().set_member("stub", module)
    return module


def _overlooked(before, after):
    """What griffe lets pass."""
    for name in before.members.keys() & after.members.keys():
        old, new = before[name], after[name]
        if ("async" in old.labels) != ("async" in new.labels):
            yield f"{old.path}: Changed between a function and a coroutine"
        elif old.is_attribute and new.is_attribute and str(old.value) != str(new.value):
            yield f"{old.path}: Value was changed: {old.value} -> {new.value}"
        elif old.is_class and new.is_class:
            yield from _overlooked(old, new)


def _below(module):
    for name, member in module.members.items():
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield member
            yield from _below(member)


def _target(member):
    return member.final_target if member.is_alias else member


def _lines(name, thing, public_names):
    if thing.is_function:
        returns = f" -> {thing.returns}" if thing.returns else ""
        keyword = "async def" if "async" in thing.labels else "def"
        yield f"{keyword} {name}({_parameters(thing)}){returns}: ..."
    elif thing.is_class:
        yield f"class {name}({', '.join(_ancestors(thing, public_names))}):".replace("()", "")
        # Callers only read statistics, so a new field in them is an addition.
        unused = _NOT_FOR_CALLERS | ({"__init__"} if name.endswith("Statistics") else set())
        members = [
            f"    {line}"
            for each, member in sorted(thing.all_members.items())
            if (each.endswith("__") or not each.startswith("_")) and each not in unused
            for line in _lines(each, _target(member), public_names)
        ]
        yield from members or ["    ..."]
    elif name.isupper() and thing.value is not None:  # such as the members of an enum
        yield f"{name} = {thing.value}"
    else:
        yield f"{name}: ..."


def _ancestors(kind, public_names):
    """Those that a caller can name, as in an `except`."""
    bases = [base for each in [kind, *kind.mro()] for base in each.bases]
    paths = dict.fromkeys(getattr(base, "canonical_path", base) for base in bases)
    return [
        public_names.get(path, path)
        for path in paths
        if path in public_names or not path.startswith("peerlane.")
    ]


def _parameters(function):
    words, last = [], None
    for each in function.parameters:
        if last is _KIND.positional_only and each.kind is not last:
            words.append("/")
        if each.kind is _KIND.keyword_only and last not in (each.kind, _KIND.var_positional):
            words.append("*")
        stars = {_KIND.var_positional: "*", _KIND.var_keyword: "**"}.get(each.kind, "")
        default = "" if stars or each.required else f"={_value(each.default, function)}"
        words.append(stars + each.name + default)
        last = each.kind
    return ", ".join(words + ["/"] * (last is _KIND.positional_only))


def _value(expression, function):
    """A constant stands for its value, which may change under the same name."""
    if isinstance(expression, griffe.ExprName) and "peerlane." in expression.canonical_path:
        with contextlib.suppress(KeyError):  # griffe does not see what a tuple assigns
            named = _target(function.modules_collection[expression.canonical_path])
            if named.is_attribute:
                return _value(named.value, function)
    return expression


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--renew", action="store_true", help="accept the interface as it is")
    parser.add_argument("--source", type=Path, default=HERE.parents[2] / "src")
    parser.add_argument("--snapshot", type=Path, default=HERE / "snapshot")
    options = parser.parse_args(arguments)
    new, files = stubs(options.source), sorted(options.snapshot.glob("*.txt"))
    if options.renew:
        options.snapshot.mkdir(exist_ok=True)
        for file in files:
            file.unlink()
        for path, text in new.items():
            (options.snapshot / f"{path}.txt").write_text(text)
    elif not files:
        sys.exit(f"there is no snapshot in {options.snapshot}; make one with --renew")
    elif found := sorted(breaks({file.stem: file.read_text() for file in files}, new)):
        sys.exit("\n".join([*found, "If these breaks are meant, accept them with --renew."]))


if __name__ == "__main__":
    main()
