"""Finds the command-line options that a script defines with argparse or absl, by reading its source."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from macml.runner.errors import BadInput


@dataclass(frozen=True)
class ScriptFlag:
    """One option of a script."""

    option: str
    """As it is typed, such as `--batch-size`."""
    style: str = "value"
    """"value", "several" for separate words, "commas" for absl's lists, or one of argparse's actions for a switch."""

    def words_for(self, value: Any) -> list[str]:
        """Return the arguments that give the option this value. Raises BadInput for a switch and no truth value."""
        if self.style in ("store_true", "store_false", "BooleanOptionalAction"):
            return self._words_for_a_switch(value)
        if isinstance(value, list) and self.style == "several":
            return [self.option, *map(str, value)]
        if isinstance(value, list) and self.style == "commas":
            return [f"{self.option}={','.join(map(str, value))}"]
        text = json.dumps(value, separators=(",", ":")) if isinstance(value, list | dict) else str(value)
        return [f"{self.option}={text}"]

    def _words_for_a_switch(self, value: Any) -> list[str]:
        """Return the arguments that leave a switch's variable with this truth value."""
        if not isinstance(value, bool):
            raise BadInput(
                f"The script's option {self.option} is a switch, so it takes true or false, not {value}."
            )
        if self.style == "BooleanOptionalAction":
            return [self.option if value else f"--no-{self.option.lstrip('-')}"]
        return [self.option] if value == (self.style == "store_true") else []


def find_flags(trees: Iterable[ast.Module]) -> dict[str, ScriptFlag]:
    """Return the options that the code defines, by each name that may stand for one."""
    flags: dict[str, ScriptFlag] = {}
    for call in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)):
        function = getattr(call.func, "attr", getattr(call.func, "id", ""))
        texts = [
            one.value for one in call.args if isinstance(one, ast.Constant) and isinstance(one.value, str)
        ]
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if function == "add_argument":
            flags |= _argparse_flags([text for text in texts if text.startswith("-")], keywords)
        elif function.startswith("DEFINE_") and (
            name := _word(keywords.get("name")) or next(iter(texts), None)
        ):
            flags[name] = ScriptFlag(f"--{name}", "commas" if function == "DEFINE_list" else "value")
    return flags


def _argparse_flags(options: list[str], keywords: Mapping[str | None, ast.expr]) -> dict[str, ScriptFlag]:
    """Return the names of one call of `add_argument`. A positional argument has none."""
    action = _word(keywords.get("action")) or "store"
    if not options or action not in ("store", "store_true", "store_false", "BooleanOptionalAction"):
        return {}
    takes_several = "nargs" in keywords and _word(keywords["nargs"]) != "?"
    flag = ScriptFlag(
        max(options, key=len), action if action != "store" else "several" if takes_several else "value"
    )
    names = [option.lstrip("-") for option in options]
    names += [name.replace("-", "_") for name in names]
    return dict.fromkeys(filter(None, [*names, _word(keywords.get("dest"))]), flag)


def _word(node: ast.expr | None) -> str | None:
    """Return the text of a string, or the last name of an expression such as `argparse.BooleanOptionalAction`."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else None
    return getattr(node, "attr", getattr(node, "id", None))


def with_flags(argv: list[str], settings: Iterable[tuple[ScriptFlag, Any]]) -> list[str]:
    """Return a script's arguments with these options after its own, where they win, and before any `--`."""
    end = argv.index("--") if "--" in argv else len(argv)
    before, after = argv[:end], argv[end:]
    for flag, value in settings:
        if flag.style in ("store_true", "store_false"):  # Nothing later can take a switch back.
            before = [word for word in before if word != flag.option]
        before += flag.words_for(value)
    return before + after
