"""Writes the API reference, and pins new public names in tests/public_api.txt.

griffe2md renders the docstrings. It is given the names as `tests/public_api.py` finds them at run
time, since the source alone shows neither a tensor's methods nor many layers' arguments.
"""

import itertools
import re
import sys
import textwrap
from pathlib import Path

import griffe
import griffe2md

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # this checkout, and its tests

from tests import public_api

FOLDER = Path(__file__).with_name("api")
COMMAND = "python docs/generate_api.py"
INTRODUCTION = f"""# API reference

These names and arguments keep working in later releases. `help(dpt.nn.Linear)` shows the same text
as these pages, which `{COMMAND}` writes from the code. The examples begin with:

```python
import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
```
"""
TEMPLATE = griffe2md.prepare_env().get_template("docstring.md.jinja")
CONTEXT = griffe2md.prepare_context(griffe.Module(""))


def rendered(docstring):
    """The docstring as Markdown."""
    text = re.sub(r"^Example:$", "Examples:", docstring, flags=re.MULTILINE)
    sections = griffe.parse_google(
        griffe.Docstring(text),
        warnings=False,
        returns_named_value=False,
        returns_multiple_items=False,
    )
    for index, section in enumerate(sections):
        # griffe2md's own forms of these two expect a type, and an anchor for each attribute.
        if isinstance(section, griffe.DocstringSectionAttributes):
            sections[index] = griffe.DocstringSectionParameters(section.value, "Attributes:")
        elif isinstance(section, griffe.DocstringSectionReturns):
            (result,) = section.value
            words = ": ".join(filter(None, [result.annotation, result.description]))
            sections[index] = griffe.DocstringSectionText(f"**Returns:** {words}")
    return "\n\n".join(TEMPLATE.render(CONTEXT, docstring_sections=[x]).strip() for x in sections)


def short_name(entry):
    return entry.name.removeprefix(entry.owner or entry.section).lstrip(". ")


def file_name(section):
    return f"{section.lower().replace(' ', '-')}.md"


def member_parts(members, described):
    """A member with more to say than a summary gets a heading, unless it is described elsewhere."""
    names = {short_name(member): member for member in members}
    bases = [f"`{name.removeprefix('extends ')}`" for name in names if " " in name]
    operators = [f"`{name}`" for name in names if name.startswith("__")]
    items, sections = [], []
    for name, member in names.items():
        if member.docstring:
            is_short = "\n\n" not in member.docstring or member.docstring in described
            if is_short:
                items.append(f"- `{name}{member.signature}`: {member.summary}")
            else:
                sections += [f"### `{name}{member.signature}`", rendered(member.docstring)]
    return [
        *(f"It has the members of {base} too." for base in bases),
        *["**Members:**", "\n".join(items)] * bool(items),
        *[f"It defines {', '.join(operators)}."] * bool(operators),
        *sections,
    ]


def page(section, tops, entries):
    if section == public_api.OPS:
        parts = ["\n".join(f"- `{x.name[3:]}{x.signature.replace('*, ', '')}`" for x in tops)]
    elif section == public_api.LAUNCHER:
        parts = ["\n".join(f"- `{short_name(flag)}`: {flag.summary}" for flag in tops)]
    else:
        described, parts = {entry.docstring for entry in entries if not entry.owner}, []
        for entry in tops:
            parts.append(f"## {short_name(entry)}")
            parts += [f"```text\n{entry.name}{entry.signature}\n```"] * bool(entry.signature)
            parts.append(rendered(entry.docstring))
            parts += member_parts([x for x in entries if x.owner == entry.name], described)
    return "\n\n".join([f"# {section}", *(part.strip() for part in parts)]) + "\n"


def pages(entries):
    """The text of each file of the reference, by its path."""
    entries = [entry for entry in entries if not entry.is_inherited]
    texts, index = {}, [INTRODUCTION]
    everything = (entry for entry in entries if not entry.owner)
    for section, group in itertools.groupby(everything, lambda entry: entry.section):
        tops, path = list(group), FOLDER / file_name(section)
        texts[path] = page(section, tops, entries)
        index.append(f"## [{section}](api/{path.name})\n")
        if section not in (public_api.OPS, public_api.LAUNCHER):
            index.append(textwrap.fill(", ".join(f"`{short_name(x)}`" for x in tops), 100) + "\n")
    return texts | {FOLDER.with_suffix(".md"): "\n".join(index)}


def main():
    entries = list(public_api.entries())
    pinned, current = public_api.read_pins(), public_api.signatures(entries)
    if broken := public_api.breaks(pinned, current):
        advice = f"Undo this. If it was never released, delete its line in {public_api.PINS}."
        sys.exit("\n".join([*broken, advice]))
    names = sorted([*pinned, *public_api.unpinned(pinned, entries)])
    public_api.PINS.write_text("".join(f"{name}{current[name]}\n" for name in names))
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages(entries).items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
