"""The keys that the names in `keep` and `ignore` stand for."""

import re
from collections.abc import Iterable, Sequence


def patterns(names: Iterable[str], prefixes: Sequence[str]) -> list[str]:
    """Wildcard patterns for each name and all that lies under it."""
    return [
        prefix + name.removesuffix(".") + rest
        for name in names
        for prefix in ("", *prefixes)
        for rest in ("", ".*")
    ]


def covered(keys: Iterable[str], names: Iterable[str], prefixes: Sequence[str]) -> list[str]:
    expressions = [re.escape(text).replace(r"\*", ".*") for text in patterns(names, prefixes)]
    return [key for key in keys if any(re.fullmatch(text, key) for text in expressions)]
