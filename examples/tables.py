"""Finds the texts and their labels in a CSV or TSV file, for finetune_text.py."""

import csv
import io
import re
from collections import Counter

SEPARATORS = "\t,;|"
USUAL_NAMES = {
    "text": {"text", "sentence", "review", "comment", "message", "content", "tweet"},
    "label": {"label", "labels", "class", "category", "sentiment", "target"},
}

csv.field_size_limit(2**30)


def labelled_texts(contents, separator=None, header=None, text=None, label=None):
    """(text, label) pairs, and a note of how they were read. What is not given is worked out."""
    rows = _rows(contents, separator)
    columns = list(zip(*rows, strict=True))
    text_at, label_at = _named("text", text, columns), _named("label", label, columns)
    others = [i for i, x in enumerate(columns) if i not in (text_at, label_at) and _is_data(x[1:])]
    others.sort(key=lambda i: len(set(columns[i][1:])))  # labels repeat, and texts do not
    if len(others) != [text_at, label_at].count(None) and None in (text_at, label_at):
        raise ValueError(
            f"The table's first row is {rows[0]}. Say which columns to use with --text-column and "
            "--label-column, by name or by number from 1."
        )
    text_at = others.pop() if text_at is None else text_at
    label_at = others.pop() if label_at is None else label_at
    if header is None:
        header = rows[0][label_at] not in columns[label_at][1:]
    pairs = [(row[text_at], row[label_at]) for row in rows[header:]]
    whole = [pair for pair in pairs if all(pair)]
    if not 2 <= (count := len({name for _, name in whole})) <= len(whole) / 2:
        raise ValueError(
            f"Column {label_at + 1} has {count} labels in {len(whole)} rows, but there must be two "
            "or more, which repeat. Name another with --label-column."
        )
    note = f"{len(whole):,} texts in column {text_at + 1}, with labels in column {label_at + 1}"
    note += f", under the header {rows[0]}" * header
    return whole, note + f"; {len(pairs) - len(whole)} rows lack one" * (pairs != whole)


def _rows(contents, separator):
    if hint := re.match(r"sep=(.)\r?\n", contents):  # Excel's
        separator, contents = separator or hint[1], contents[hint.end() :]
    separators = SEPARATORS if separator is None else [separator.replace("\\t", "\t")]
    if len(separators[0]) != 1:
        raise ValueError(f"--separator must be one character, not {separator!r}.")
    readings = {x: _reading(contents, x) for x in separators}
    fitting = [x for x, rows in readings.items() if _is_table(rows)]
    if len(fitting) > 1 and "\t" not in fitting:
        raise ValueError(f"The separator could be any of {fitting}. Name it with --separator.")
    if fitting:
        return list(readings[fitting[0]].values())
    likeliest = max(readings, key=lambda x: _usual_width(readings[x])[1])
    width, count = _usual_width(rows := readings[likeliest])
    if not count or len(rows) < 2:
        raise ValueError("The file has no rows of a text and a label. Is --separator needed?")
    line = next(line for line, row in rows.items() if len(row) != width)
    raise ValueError(
        f"Line {line + bool(hint)} has {len(rows[line])} cells, but most have {width}. A text that "
        f"holds {likeliest!r} or a line break must be in double quotes, with its quotes doubled."
    )


def _reading(contents, separator):
    """Many TSV files do not quote, so that a stray quote would swallow the lines up to the next."""
    plain = _parsed(contents, delimiter=separator, quoting=csv.QUOTE_NONE)
    try:
        spaced = separator != "\t"
        quoted = _parsed(contents, delimiter=separator, strict=True, skipinitialspace=spaced)
    except csv.Error:
        return plain
    may_swallow = len(quoted) < len(plain) and (separator == "\t" or not _is_table(quoted))
    return plain if may_swallow and _is_table(plain) else quoted


def _parsed(contents, **dialect):
    """The rows that are not empty, by the line on which each ends."""
    reader = csv.reader(io.StringIO(contents, newline=""), **dialect)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return {line: row for line, row in rows if any(row)}


def _usual_width(rows):
    """And how many rows have it."""
    widths = Counter(len(row) for row in rows.values() if len(row) > 1)
    return widths.most_common(1)[0] if widths else (0, 0)


def _is_table(rows):
    return _usual_width(rows)[1] == len(rows) > 1


def _named(kind, wanted, columns):
    """The place of the column that is asked for, or else of the one with a usual name, if any."""
    names = [column[0].lower() for column in columns]
    if wanted is None:
        usual = [i for i, name in enumerate(names) if name in USUAL_NAMES[kind]]
        usual = [i for i in usual if columns[i][0] not in columns[i][1:]]
        return usual[0] if len(usual) == 1 else None
    if wanted.isdecimal() and 1 <= int(wanted) <= len(columns):
        return int(wanted) - 1
    if names.count(wanted.lower()) != 1:
        raise ValueError(f"--{kind}-column is {wanted!r}, but the table's first row is {names}.")
    return names.index(wanted.lower())


def _is_data(cells):
    """Not so an empty column, or one that numbers the rows."""
    return any(cells) and not (all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells))
