"""The second check of a schema's JSON, by jsonschema, for what a grammar cannot see.

llguidance lets 29 February through in any year, and rounds very large integers. The check must find
only such faults. So it reads patterns and decimal multiples as llguidance does, and a schema that
the two libraries would still read differently is refused before anything is written.
"""

import copy
import json
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

from console import InputError

Schema = dict[str, Any]
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # whose keys are no keywords
VALUES = ("const", "enum", "default", "examples", "x-")  # how the keys begin that hold no schema


def parts_of(schema: Any, place: str = "#") -> Iterator[tuple[str, Schema]]:
    """The schema and each one inside it, with its place. A `$ref` may point under any key."""
    if isinstance(schema, list):
        for i, child in enumerate(schema):
            yield from parts_of(child, f"{place}/{i}")
    elif isinstance(schema, dict):
        yield place, schema
        for key, child in schema.items():
            if key in BY_NAME and isinstance(child, dict):
                for name in child:
                    yield from parts_of(child[name], f"{place}/{key}/{name}")
            elif not str(key).startswith(VALUES):
                yield from parts_of(child, f"{place}/{key}")


def draft_of(schema: Schema) -> Any:
    """The validator of the draft that `$schema` names, or else of the newest."""
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def differences(part: Schema, draft: Any) -> Iterator[str]:
    """llguidance takes the spellings of all drafts at once, and jsonschema those of one."""
    import jsonschema

    keywords = part.keys() & draft.VALIDATORS.keys()
    if isinstance(part.get("items"), list) and "prefixItems" in draft.VALIDATORS:
        yield "a list under `items` is of an older draft; call it `prefixItems`"
    for key in sorted(part.keys() & {"prefixItems", "const"} - keywords):
        yield f"`{key}` is newer than the draft that `$schema` names; remove `$schema`"
    for key in sorted(part.keys() & {"exclusiveMinimum", "exclusiveMaximum"}):
        if isinstance(part[key], bool) != (draft is jsonschema.Draft4Validator):
            yield f"`{key}` is a number, except in draft 4, where it is true or false"
    if "$ref" in keywords and "dependentRequired" not in draft.VALIDATORS:  # draft 7 or older
        for key in sorted(keywords - {"$ref"}):
            yield f"in this draft, `{key}` does not count beside `$ref`; join the two with `allOf`"


def check_dialect(schema: Schema) -> None:
    for place, part in parts_of(schema):
        named = part.get("$schema", "")
        if not isinstance(named, str) or "draft-03" in named:
            cause = f"`$schema` is {named!r}, and not the address of draft 4 or a later one"
        else:
            cause = next(differences(part, draft_of(schema)), "")
        if cause:
            raise InputError(f"--schema, at {place}: {cause}")


@lru_cache(64)
def matcher_of(pattern: str) -> tuple[Any, Any]:
    """llguidance's tokenizer of bytes, and its state before a JSON string with this pattern."""
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    return tokenizer, LLMatcher(tokenizer, grammar, log_level=0)


def has_pattern(text: str, pattern: str) -> bool:
    r"""By llguidance. Python's `re` lacks `\p{L}`, and reads `\W` and `[[:alpha:]]` otherwise."""
    tokenizer, start = matcher_of(pattern)
    written = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # as it writes DEL
    tokens = tokenizer.tokenize_str(written)
    return start.deep_copy().try_consume_tokens(tokens) == len(tokens)


# Four of jsonschema's keywords, written again. Each yields the faults of `value`.


def pattern(validator: Any, regex: str, value: Any, schema: Schema) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not has_pattern(value, regex):
        yield ValidationError(f"{value!r} does not match {regex!r}")


def multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Iterator[Exception]:
    """In decimal. In binary, 35.48 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def by_pattern(validator: Any, rules: Schema, value: Any, schema: Schema) -> Iterator[Exception]:
    for key in value if isinstance(value, dict) else ():
        for regex, rule in rules.items():
            if has_pattern(key, regex):
                yield from validator.descend(value[key], rule)


def additional(validator: Any, rule: Any, value: Any, schema: Schema) -> Iterator[Exception]:
    for key in value if isinstance(value, dict) else ():
        matched = (has_pattern(key, regex) for regex in schema.get("patternProperties", ()))
        if key not in schema.get("properties", ()) and not any(matched):
            yield from validator.descend(value[key], rule)


KEYWORDS = {
    "pattern": pattern,
    "multipleOf": multiple_of,
    "patternProperties": by_pattern,
    "additionalProperties": additional,
}


def validator_of(schema: Schema) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.extend(draft_of(schema), KEYWORDS)
    schema = copy.deepcopy(schema)
    for _, part in parts_of(schema):
        part.pop("$schema", None)  # at which jsonschema would go back to its own keywords
    offline: Any = referencing.Registry()  # so that no $ref is fetched
    formats = jsonschema.Draft202012Validator.FORMAT_CHECKER  # older drafts know fewer
    return kind(schema, format_checker=formats, registry=offline)


def fault_in(text: str, validator: Any) -> str:
    try:
        error = next(validator.iter_errors(json.loads(text)), None)
    except Exception as failure:  # of many kinds, as for a number of 5,000 digits
        return f"it cannot be checked: {str(failure)[:80]}"
    return error.message[:200] if error else ""
