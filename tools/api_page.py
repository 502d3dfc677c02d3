"""The reference pages of the Python API, made from the docstrings of the public names."""

import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import griffe
from markdown_parts import code, one_line, page

SOURCE = Path(__file__).parents[1] / "src"
ABOUT = """
This page describes the public names of {}. A name that the reference lacks is private, and may
change. `help()` shows the same text.
"""
# These have pages of their own.
APART = ("roving.rl", "roving.backends")
LABELS = {"parameters": "Arguments", "other parameters": "Keywords"}
WIDTH = 88


def api_page() -> str:
    modules = [each for each in public_modules(package()) if not each.path.startswith(APART)]
    subject = "`roving` and its modules, apart from [`roving.rl`](rl-api.md) and\n"
    return modules_page("Python API", subject + "[`roving.backends`](backend-api.md)", modules)


def rl_page() -> str:
    return modules_page("Reinforcement learning API", "`roving.rl`", [package()["rl"]])


def backends_page() -> str:
    return modules_page("Backend API", "`roving.backends`", public_modules(package()["backends"]))


@cache
def package() -> griffe.Module:
    return griffe.load("roving", search_paths=[SOURCE], docstring_parser="google")


def modules_page(title: str, subject: str, modules: Iterable[griffe.Module]) -> str:
    described: dict[str, str] = {}
    parts = [ABOUT.format(subject)]
    for module in sorted(modules, key=lambda module: module.path):
        parts += module_parts(module, described)
    return page(title, *parts)


def public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for name, member in module.members.items():
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from public_modules(member)


def module_parts(module: griffe.Module, described: dict[str, str]) -> Iterator[str]:
    """Describe a module's names. `described` has the heading of each object that has one."""
    yield f"## Module {module.path}"
    yield from docstring_parts(module)
    standard, elsewhere, own = [], [], []
    # Another name for a thing comes after the thing itself.
    names = sorted(map(str, module.exports or ()), key=str.casefold)
    for name in sorted(names, key=lambda name: is_synonym(resolved(module.members.get(name)))):
        member = meant_by(resolved(module.members.get(name)))
        if member is None or is_borrowed(member):
            standard.append(f"`{name}`")
        elif heading := described.get(member.path):
            elsewhere.append(f"[`{name}`](#{heading.replace('.', '').lower()})")
        elif not member.is_module:
            described[member.path] = f"{module.path}.{name}"
            own.append(member)
    if standard:
        yield f"These are the standard library's own: {', '.join(standard)}."
    if elsewhere:
        yield f"These are described under another heading: {', '.join(elsewhere)}."
    for member in own:
        yield f"### {described[member.path]}"
        yield from object_parts(described[member.path].rpartition(".")[2], member)


def resolved(member: griffe.Object | griffe.Alias | None) -> griffe.Object | None:
    """Follow imports to where Roving defines a name. Return None if another package does."""
    try:
        return member.final_target if isinstance(member, griffe.Alias) else member
    except griffe.AliasResolutionError:
        return None


def is_borrowed(member: griffe.Object) -> bool:
    """Say whether a name is only declared, and comes from the standard library on first use."""
    return member.is_attribute and member.value is None and not member.docstring


def is_synonym(member: griffe.Object | None) -> bool:
    return member is not None and member.is_attribute and isinstance(member.value, griffe.ExprName)


def meant_by(member: griffe.Object | None) -> griffe.Object | None:
    """Follow `A = B`, and `f = instance.method`, to the definition that has the docstring."""
    if member is None or not member.is_attribute or member.docstring:
        return member
    if is_synonym(member):
        return resolved(member.parent.members.get(member.value.name)) or member
    if isinstance(member.value, griffe.ExprAttribute):
        instance = member.parent[member.value.first.name]
        return member.parent[instance.value.function.name][member.value.last.name]
    return member


def object_parts(name: str, member: griffe.Object) -> Iterator[str]:
    if member.is_function:
        parameters = list(member.parameters)[1 if member.parent.is_class else 0 :]
        yield code(signature(name, parameters, member.returns), "text")
    elif member.is_attribute and not member.docstring:
        yield code(f"{name} = {member.value}", "text")
    elif member.is_class and is_made_by_users(member) and len(member.parameters) > 1:
        yield code(signature(name, list(member.parameters)[1:]), "text")
    yield from docstring_parts(member)
    if member.is_class:
        if bases := [base for base in member.mro() if is_exported(base)]:
            yield f"Its base class is `{bases[0].name}`."
        yield from member_parts(member)


def is_made_by_users(kind: griffe.Class) -> bool:
    """Say whether a constructor is public. That of a result, which only Roving makes, is not."""
    owners = [kind, *kind.mro()]
    is_plain = "dataclass" in kind.labels or kind.name.endswith("Error")
    return is_plain or any(sections(owner, "parameters") for owner in owners)


def sections(member: griffe.Object, kind: str | None = None) -> list[griffe.DocstringSection]:
    """Return the sections of a docstring, or only those of one kind."""
    if not member.docstring:
        return []
    found = member.docstring.parse(warnings=False, returns_multiple_items=False)
    return [section for section in found if kind in (None, section.kind.value)]


def is_exported(kind: griffe.Class) -> bool:
    modules = public_modules(package())
    return any(kind.name in map(str, module.exports or ()) for module in modules)


def member_parts(kind: griffe.Class) -> Iterator[str]:
    """Describe a class's attributes and methods, with those that it has from private bases."""
    members = {}
    for owner in [kind, *kind.mro()]:
        if owner is not kind and is_exported(owner):
            break
        for name, member in owner.members.items():
            if name.startswith("_") or member.is_alias:
                continue
            if member.docstring or is_field(member):
                members.setdefault(name, member)
    attributes = {name: attribute(each) for name, each in members.items() if each.is_attribute}
    for section in sections(kind, "attributes"):
        attributes |= {entry.name: item(entry) for entry in section.value}
    if attributes:
        yield "Attributes:"
        yield "\n".join(attributes.values())
    for method in (member for member in members.values() if member.is_function):
        parameters = list(method.parameters)[0 if "staticmethod" in method.labels else 1 :]
        yield f"#### {kind.name}.{method.name}"
        yield code(signature(method.name, parameters, method.returns), "text")
        yield from docstring_parts(method)


def is_field(member: griffe.Object) -> bool:
    """Say whether a member is a field of a record, such as a named tuple."""
    owner = member.parent
    is_record = "__init__" not in owner.members or "dataclass" in owner.labels
    return is_record and "instance-attribute" in member.labels and bool(member.annotation)


def attribute(member: griffe.Attribute) -> str:
    """Describe an attribute. A field that has no docstring shows its type."""
    if not member.docstring:
        return f"- `{member.name}` (`{member.annotation}`)"
    return f"- `{member.name}`: {one_line(member.docstring.value)}"


def signature(name: str, parameters: griffe.Parameters, returns: object = None) -> str:
    kinds = griffe.ParameterKind
    words = []
    for each in parameters:
        if each.kind is kinds.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        default = "" if stars or each.default is None else f" = {each.default}"
        annotation = f": {each.annotation}" if each.annotation else ""
        words.append(f"{stars}{each.name}{annotation}{default}")
    result = f" -> {returns}" if returns else ""
    if len(line := f"{name}({', '.join(words)}){result}") <= WIDTH:
        return line
    return "".join([f"{name}(\n", *(f"    {word},\n" for word in words), f"){result}"])


def docstring_parts(member: griffe.Object) -> Iterator[str]:
    for section in sections(member):
        kind = section.kind.value
        if kind == "attributes" and member.is_class:
            continue  # `member_parts` lists them with the others.
        if kind == "text":
            yield section.value
        elif kind == "admonition":
            yield f"{section.title}:"
            yield example(section.value.description)
        elif kind == "examples":
            yield "Examples:"
            yield example("\n\n".join(text for _, text in section.value))
        elif kind in ("returns", "yields"):
            yield f"{kind.title()}: {one_line(section.value[0].description)}"
        else:
            yield f"{LABELS.get(kind, kind.title())}:"
            yield "\n".join(map(item, section.value))


def example(text: str) -> str:
    """Fence an example. A first line that ends in `::` introduces the code below it."""
    if "```" in text:
        return text
    first, _, rest = text.strip().partition("\n")
    if not first.endswith("::"):
        return code(textwrap.dedent(text), "python")
    fenced = code(textwrap.dedent(rest), "python")
    return fenced if first == "::" else f"{first[:-1]}\n\n{fenced}"


def item(entry: griffe.DocstringElement) -> str:
    name = getattr(entry, "name", None) or entry.annotation
    return f"- `{name}`: {one_line(entry.description)}"
