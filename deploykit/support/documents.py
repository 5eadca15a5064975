"""Reads the YAML files that users write, and checks them against a schema."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import pydantic
import yaml

from deploykit.errors import InputError, suggest
from deploykit.support import formats
from deploykit.support.files import check_readable

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000
_BLANK_HINT = "Give it a value, or remove it. Is a template's variable unset?"
_NULL = "tag:yaml.org,2002:null"

KeyPath = tuple[str | int, ...]
Schema = TypeVar("Schema", bound=pydantic.BaseModel)


@dataclass(frozen=True)
class Document:
    path: Path
    values: dict[str, Any]
    lines: Mapping[KeyPath, int]
    nulls: tuple[KeyPath, ...]
    """The keys whose value is spelled out as null."""

    def where(self, *keys: str | int) -> str:
        """`file:line` of a key, or of the nearest key above it."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.path}:{self.lines[keys]}" if keys else str(self.path)

    def check_version(self, newest: int) -> None:
        formats.check_version(self.where("version"), self.values.get("version"), newest)

    def refuse_nulls(self) -> None:
        """For a file in which null means nothing but that a template's variable was unset."""
        if self.nulls:
            keys = self.nulls[0]
            raise InputError(f"{self.where(*keys)}: {_name(keys)} is null", _BLANK_HINT)

    def profile_reference(self, text: str) -> str:
        """A shipped name stays as it is. A path is relative to this file."""
        is_path = "/" in text or text.lower().endswith((".yaml", ".yml"))
        return self.beside(text) if is_path else text

    def beside(self, path: str) -> str:
        """A path in this file is relative to its folder."""
        return str((self.path.parent / Path(path).expanduser()).absolute())

    def validate(self, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate(self.values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            keys = fault["loc"]
            name = ".".join(map(str, keys))
            if fault["type"] in ("extra_forbidden", "invalid_key"):
                hint = suggest(str(keys[-1]), _keys_under(schema, keys[:-1]))
                raise InputError(f"{self.where(*keys)}: unknown key '{name}'", hint) from error
            raise InputError(f"{self.where(*keys)}: {name}: {_cause(fault)}") from error


class _Loader(yaml.SafeLoader):
    """Takes 1:8 and 0640 for text, and not for numbers in base 60 and 8, as YAML 1.1 does."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        has_odd_base = tag.endswith((":int", ":float")) and re.search(r":|^[-+]?0[\d_]+$", value)
        return self.DEFAULT_SCALAR_TAG if has_odd_base else tag


def _cause(fault: Mapping[str, Any]) -> str:
    """pydantic's message, with what was found, since "1" and 1 look alike."""
    cause, found = str(fault["msg"]).removeprefix("Value error, "), fault["input"]
    if not cause.startswith("Input should"):
        return cause
    cause = cause.replace("Input should", "it should", 1)
    if isinstance(found, str):
        if fault["type"] == "literal_error" and found == fault["ctx"]["expected"]:
            return f"it should be the number {found}, with no quotes"
        return f"{cause}, not the text {reprlib.repr(found)}"
    if isinstance(found, int | float) and fault["type"] == "string_type":
        return f"{cause}: put it in quotes"
    return cause


def _no_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


NO_SWITCH = pydantic.BeforeValidator(_no_switch)
"""For a number: pydantic would take YAML's `no` and `off` for 0, and `yes` for 1."""


def section_or(key: str, keep_null: bool = False) -> pydantic.BeforeValidator:
    """Lets `section: text` stand for `section: {key: text}`."""
    return pydantic.BeforeValidator(
        lambda v: {key: v} if isinstance(v, str) else v if keep_null else v or {}
    )


def read_document(path: Path, what: str) -> Document:
    check_readable(path, what, MAX_BYTES)
    # Given bytes, PyYAML handles UTF-8 and UTF-16 byte-order marks itself.
    content = path.read_bytes()
    try:
        _check_nesting(content)
        root = yaml.compose(content, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: a {what} must be YAML of the form 'key: value'")
        lines: dict[KeyPath, int] = {}
        nulls = []
        for count, (keys, mark, value) in enumerate(_walk(root, ())):
            if count > MAX_VALUES or len(keys) > MAX_DEPTH:
                raise _fault(f"its aliases expand past {MAX_VALUES:,} values", mark)
            if keys in lines:
                raise _fault(f"duplicate key '{keys[-1]}', first on line {lines[keys]}", mark)
            lines[keys] = mark.line + 1
            if _is_blank(value) and keys != ("description",):
                # Taken as absent, it would switch off a check, or send it to another device.
                raise InputError(f"{path}:{lines[keys]}: {_name(keys)} is blank", _BLANK_HINT)
            if value.tag == _NULL:
                nulls.append(keys)
        return Document(path, yaml.load(content, _Loader), lines, tuple(nulls))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}", _spacing_hint(error)) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text", "Save it as UTF-8.") from error
    except ValueError as error:  # PyYAML lets a date such as 2024-13-01 raise this.
        raise InputError(f"{path}: {error}", "Put quotes around text.") from error


def _spacing_hint(error: yaml.MarkedYAMLError) -> str | None:
    """For the faults that an editor does not show."""
    if "'\\t'" in str(error.problem):
        return "YAML needs spaces, not tabs."
    if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
        return "The file has no-break spaces, as text from a web page does. Type them as spaces."
    return None


def _is_blank(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.value.strip()


def _name(keys: KeyPath) -> str:
    if isinstance(keys[-1], int):
        return f"item {keys[-1] + 1} of {_name(keys[:-1])}"
    return f"'{keys[-1]}'"


def _fault(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_nesting(content: bytes) -> None:
    """Runs on the parser's events, because building the tree recurses."""
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _fault(f"nested more than {MAX_DEPTH} deep", event.start_mark)


def _walk(node: yaml.Node, keys: KeyPath) -> Iterator[tuple[KeyPath, Any, yaml.Node]]:
    """Every value, with its keys and its place in the file."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a key must be a plain name", key.start_mark)
            yield (*keys, key.value), key.start_mark, value
            yield from _walk(value, (*keys, key.value))
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*keys, index), item.start_mark, item
            yield from _walk(item, (*keys, index))


def _keys_under(schema: type[pydantic.BaseModel], keys: KeyPath) -> list[str]:
    """Where a section may be of several kinds, those of them all."""
    kinds = [schema]
    for key in keys:
        fields = [kind.model_fields[str(key)] for kind in kinds if key in kind.model_fields]
        kinds = [model for field in fields for model in _models_in(field.annotation)] or kinds
    return list(dict.fromkeys(name for kind in kinds for name in kind.model_fields))


def _models_in(annotation: Any) -> Iterator[type[pydantic.BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for part in get_args(annotation):
        yield from _models_in(part)
