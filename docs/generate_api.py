"""Writes the API reference, docs/api.md, and pins new public names in tests/public_api.txt."""

import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # this checkout, and its tests

from tests import public_api

PAGE = Path(__file__).with_name("api.md")
COMMAND = "python docs/generate_api.py"
INTRODUCTION = f"""# API reference

These names and arguments keep working in later releases. A class also has the members of the class
that it extends. `{COMMAND}` writes this page from the code.
"""


def member_lines(members, said):
    """Members share a line, unless they have a summary that the page has not given yet."""
    plain, described = [], []
    for member in members:
        code = member.name.removeprefix(member.owner)[1:] + member.signature
        word, _, base = code.partition("extends ")
        text = f"`{code}`" if word else f"Extends `{base}`"
        if member.summary and member.summary not in said:
            described.append(f"  - {text} {member.summary}")
        else:
            plain.append(text)
    return [f"  - {', '.join(plain)}"] * bool(plain) + described


def page(entries):
    entries = [entry for entry in entries if not entry.is_inherited]
    tops = [entry for entry in entries if not entry.owner]
    said = {entry.summary for entry in tops}
    lines = [INTRODUCTION]
    for section, group in itertools.groupby(tops, lambda entry: entry.section):
        lines.append(f"## {section}\n")
        if section == public_api.OPS:
            ops = (x.name.removeprefix("op ") + x.signature.replace("*, ", "") for x in group)
            lines.append(", ".join(f"`{op}`" for op in ops) + "\n")
            continue
        for entry in group:
            name = entry.name.removeprefix(section).lstrip(". ")
            signature = "" if section == public_api.LAUNCHER else entry.signature
            lines.append(f"- `{name}{signature}` {entry.summary}".rstrip())
            lines += member_lines([item for item in entries if item.owner == entry.name], said)
        lines.append("")
    return "\n".join(lines)


def main():
    entries = list(public_api.entries())
    pinned, current = public_api.read_pins(), public_api.signatures(entries)
    if broken := public_api.breaks(pinned, current):
        advice = f"Undo this. If it was never released, delete its line in {public_api.PINS}."
        sys.exit("\n".join([*broken, advice]))
    names = sorted([*pinned, *public_api.unpinned(pinned, entries)])
    public_api.PINS.write_text("".join(f"{name}{current[name]}\n" for name in names))
    PAGE.write_text(page(entries))


if __name__ == "__main__":
    main()
