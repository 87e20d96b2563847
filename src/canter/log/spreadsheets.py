"""How spreadsheets spell numbers."""

import re
from collections.abc import Sequence

DELIMITERS = ",;\t|"
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def uses_decimal_comma(numbers: Sequence[str]) -> bool:
    """Whether commas in these can only be decimal marks: `1,234` alone could as well be a thousand."""
    certain = any(DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS_COMMA.fullmatch(cell) for cell in numbers)
    return certain and not any("." in cell for cell in numbers)


def typed(text: str) -> bool | int | float | str:
    """The switch or number that `text` spells as Python does, or else the text."""
    plain = text.strip().replace("\N{MINUS SIGN}", "-")
    if plain.lower() in ("true", "false"):
        return plain.lower() == "true"
    try:
        return text if "_" in plain else int(plain) if plain.lstrip("-+").isdigit() else float(plain)
    except ValueError:
        return text
