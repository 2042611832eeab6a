"""Reads the Python examples out of a Markdown page."""

import re

_BLOCK = re.compile(r"^(<!-- not run: \S.* -->\n+)?```python\n((?s:.*?))^```", re.MULTILINE)


def script_of(text):
    """The blocks, at their own line numbers, except those after `<!-- not run: REASON -->`."""
    script = ""
    for block in _BLOCK.finditer(text):
        if not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script
