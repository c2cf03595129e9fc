"""JSON and JSON Lines. Numbers keep their digits, and nested objects become dotted columns."""

import itertools
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from hushgrad.data import headers, tables
from hushgrad.data.cells import Origin
from hushgrad.data.files import (
    MAX_DEPTH,
    MAX_ROW,
    Content,
    require_shape,
    row_too_long,
    too_deep,
)
from hushgrad.data.rows import Rows
from hushgrad.data.settings import DataSettings
from hushgrad.data.spelling import typed_number
from hushgrad.errors import InputError

_SPACE = re.compile(r"[\s\ufeff\x1a]*")


class _Number(str):
    __slots__ = ()


class _Twice(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise _Twice(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


class _Scanner:
    """Reads one value after another, and holds only a little more text than a row's limit."""

    def __init__(self, content: Content, settings: DataSettings) -> None:
        def fraction(text: str) -> _Number:
            # 7.0 is 7, but a longer float keeps its mark, by which a rounded id is refused.
            whole = text.endswith(".0") and len(text) <= 17
            return _Number(text[:-2] if whole else typed_number(text, settings))

        self._decode = json.JSONDecoder(
            parse_int=_Number,
            parse_float=fraction,
            parse_constant=_Number,
            object_pairs_hook=_object,
        ).raw_decode
        self._source, self._pieces = content.source, content.text(settings.encoding)
        self._text, self._at, self._ended = "", 0, False
        self.line = 1

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _load(self, pieces: int | None) -> None:
        more = list(itertools.islice(self._pieces, pieces))
        self._text, self._at = "".join([self._text[self._at :], *more]), 0
        self._ended = pieces is None or len(more) < pieces

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > MAX_ROW:
                return self._text[self._at : self._at + 1]
            self._load(8)

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self, *, may_be_table: bool = False) -> Any:
        try:
            found, end = self._decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cut = error.pos > len(self._text) - 8 or error.msg.startswith("Unterminated")
            if cut and not self._ended and may_be_table:
                self._load(None)
                return self.value()
            if cut and not self._ended:
                raise row_too_long(self.place()) from None
            self._move(min(error.pos, len(self._text.rstrip())))
            raise self.invalid(error.msg.removesuffix(" at").removesuffix(" starting")) from None
        except RecursionError:
            raise too_deep(self.place()) from None
        except _Twice as error:
            raise InputError(
                f"{self.place()} has the key {error.args[0]!r} twice. Remove one."
            ) from None
        self._move(end)
        return found

    def place(self) -> str:
        return f"Line {self.line} of {self._source}"

    def invalid(self, cause: str) -> InputError:
        return InputError(
            f"{self.place()} is not valid JSON: {cause}. Give a list of objects, or one a line."
        )


def read(content: Content, settings: DataSettings) -> Rows:
    scanner, lines = _Scanner(content, settings), array("q")
    values = _values(scanner, lines)
    start = list(itertools.islice(values, 2))
    records: Iterable[Any] = itertools.chain(start, values)
    if len(start) == 1 and (inner := _unwrapped(start[0], settings)) is not None:
        records, lines = inner, array("q")

    def origin() -> Origin:
        # Lines say nothing in a file that is one long line.
        by_line = len(lines) == 1 or (len(lines) > 1 and lines[0] != lines[-1])
        return Origin(content.source, *(("Line", np.array(lines)) if by_line else ("Row", None)))

    columns: dict[str, tuple[str, list[pa.Array]]] = {}
    done, records = 0, iter(records)
    while batch := list(itertools.islice(records, 2000)):
        try:
            found = _columns(batch, settings)
        except _Unusable as error:
            place = origin().place(done + error.row)
            raise (
                InputError(f"{place} {error.cause}") if error.cause else too_deep(place)
            ) from None
        for key, (name, _) in found.items():
            columns.setdefault(key, (name, [pa.nulls(done, pa.large_string())]))
        done += len(batch)
        require_shape(content.source, done, len(columns))
        for key, (_, chunks) in columns.items():
            chunks.append(
                found[key][1] if key in found else pa.nulls(len(batch), pa.large_string())
            )
    where = origin()
    written = (columns.pop(key) for key in list(columns))
    return tables.build(((name, pa.chunked_array(c)) for name, c in written), where, settings)


def _values(scanner: _Scanner, lines: "array[int]") -> Iterator[Any]:
    """The items of a list that fills the file, or else the values that follow one another."""
    listed = scanner.skip("[")
    while scanner.peek() and not (listed and scanner.peek() == "]"):
        lines.append(scanner.line)
        yield scanner.value(may_be_table=len(lines) == 1 and not listed)
        if not scanner.skip(",") and listed and scanner.peek() != "]":
            raise scanner.invalid("Expecting ',' or ']'")
    if listed and not scanner.skip("]"):
        raise scanner.invalid("The list is not closed")
    if scanner.peek():
        raise scanner.invalid("There is more after the list")


def _unwrapped(value: Any, settings: DataSettings) -> list[Any] | None:
    """The records of an object that holds a whole table, as APIs and pandas write one."""
    if not isinstance(value, dict) or not value or _is_one_row(value):
        return None
    parts = list(value.values())
    names, data = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(data, list):
        if all(isinstance(row, list) and len(row) == len(names) for row in data):
            return [dict(zip(map(str, names), row, strict=True)) for row in data]
    elif all(isinstance(p, dict) and p.keys() == parts[0].keys() for p in parts) and all(
        index.isdigit() for index in parts[0]
    ):
        return [{name: part[index] for name, part in value.items()} for index in parts[0]]
    lists = [p for p in parts if isinstance(p, list) and p and isinstance(p[0], dict)]
    if not lists and all(isinstance(p, list) and len(p) == len(parts[0]) for p in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return lists[0] if len(lists) == 1 and not headers.score(list(value), settings) else None


def _is_one_row(value: dict[str, Any]) -> bool:
    """Whether the object's list is a conversation or a row's details, and not a table's rows."""
    marks = {"messages": {"role", "content"}, "details": {"type", "value"}, "conversation": {"no"}}
    return any(
        isinstance(items := value.get(key), list)
        and all(isinstance(item, dict) and item.keys() >= keys for item in items)
        for key, keys in marks.items()
    )


class _Unusable(Exception):
    """A record of a batch that cannot be read. With no cause, it is nested too deeply."""

    def __init__(self, row: int, cause: str = "") -> None:
        self.row, self.cause = row, cause


def _columns(batch: list[Any], settings: DataSettings) -> dict[str, tuple[str, pa.Array]]:
    """Each column's name and texts, under its folded name."""
    for row, record in enumerate(batch):
        if type(record) is list and len(record) == len(settings.columns or ()) > 0:
            batch[row] = dict(zip(settings.columns or (), record, strict=True))
        elif type(record) is not dict:
            raise _Unusable(row, 'is not an object. Write each row as {"column": value, ...}.')
    found: dict[str, tuple[str, pa.Array]] = {}
    for name, texts in _flattened(batch, "", 1):
        key = headers.folded(name)
        if key in found:
            name, other = found[key]
            both = np.flatnonzero(np.asarray(texts.is_valid()) & np.asarray(other.is_valid()))
            if len(both):
                raise _Unusable(int(both[0]), f"has the key {name!r} twice. Remove one.")
            texts = texts.fill_null(other)
        found[key] = name, texts
    return found


def _flattened(records: list[Any], prefix: str, depth: int) -> Iterator[tuple[str, pa.Array]]:
    keys = dict.fromkeys(itertools.chain.from_iterable(records))
    require_shape("The JSON data", len(records), len(keys))
    if keys and depth > MAX_DEPTH:
        raise _Unusable(next(row for row, record in enumerate(records) if record))
    for key in keys:
        name, values = _sound(prefix + key), [record.get(key) for record in records]
        try:
            yield name, pa.array(values, pa.large_string())
        except (pa.ArrowException, UnicodeError):
            texts = [_text(value, row, depth) for row, value in enumerate(values)]
            if any(texts):
                yield name, pa.array(texts, pa.large_string())
            inner = [value if type(value) is dict else {} for value in values]
            yield from _flattened(inner, name + ".", depth + 1)


def _sound(text: str) -> str:
    """JSON can hold half of a surrogate pair, as in a text that was cut inside an emoji."""
    return text.encode(errors="replace").decode()


def _text(value: Any, row: int, depth: int) -> str | None:
    if value is None or type(value) is dict:
        return None
    return _sound(value if isinstance(value, str) else _dumped(value, row, depth))


def _dumped(value: Any, row: int, depth: int) -> str:
    if isinstance(value, list | dict) and depth >= MAX_DEPTH:
        raise _Unusable(row)
    if isinstance(value, list):
        return f"[{', '.join(_dumped(item, row, depth + 1) for item in value)}]"
    if isinstance(value, dict):
        pairs = (f"{_dumped(k, row, 0)}: {_dumped(v, row, depth + 1)}" for k, v in value.items())
        return f"{{{', '.join(pairs)}}}"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
