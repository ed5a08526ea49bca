"""The nearest valid name, for messages about one that is not."""

import difflib
from collections.abc import Iterable


def suggestion(name: str, valid: Iterable[str], listed: int = 20) -> str:
    """Return " Did you mean ...?" with the valid name nearest to `name`, or else the choices if they are few,
    or else "".
    """
    by_lowercase = {choice.lower(): choice for choice in valid}
    if close := difflib.get_close_matches(name.lower(), by_lowercase, n=1):
        return f" Did you mean {by_lowercase[close[0]]}?"
    if 0 < len(by_lowercase) <= listed:
        return f" The choices are {', '.join(by_lowercase.values())}."
    return ""
