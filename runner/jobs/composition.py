"""Composes a config with Hydra, and turns Hydra's errors into sentences."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from macml.configs import schema
from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput

GROUPS = ("data", "model", "optimizer", "schedule", "loss", "callbacks", "experiment")
_HYDRA_CALL = re.compile(
    r"(choice|glob|sort|shuffle|tag|str|bool|json_str|extend_list)\(.*\)|(range|interval|int|float)\(.*\d.*\)"
)
_EXTRAS = ("joblib", "optuna")


@contextmanager
def open_hydra(config_dir: str | None = None, config_path: str | None = None) -> Iterator[Hydra]:
    """Yield a Hydra over our configs and the user's, and afterwards put back any that the caller had set up."""
    schema.register()
    setbase("1.3")
    search_path = create_config_search_path("pkg://macml.configs")
    for folder in filter(None, (config_path, config_dir)):
        path = Path(folder).expanduser().absolute()
        if not path.is_dir():
            raise BadInput(f"The config folder {path} does not exist.")
        # Hydra wants its schemas last.
        search_path.prepend("command-line", f"file://{path}", SearchPathQuery(provider="schema"))
    shared = GlobalHydra.instance()
    previous = shared.hydra
    shared.hydra = None
    # Hydra copies its whole store for every question about a group, and then each config that it takes out.
    store = ConfigStore.instance()
    vars(store)["__deepcopy__"] = lambda memo: store
    try:
        yield Hydra.create_main_hydra2("macml-train", search_path)
    finally:
        GlobalHydra.instance().hydra = previous
        vars(store).pop("__deepcopy__", None)


def tidy(overrides: list[str]) -> list[str]:
    """Supply the `+` and the quotes that Hydra wants where the meaning is plain without them."""
    custom = {item.partition("=")[0] for item in overrides if item.endswith("=custom")}
    tidied = []
    for item in overrides:
        key, equals, value = item.partition("=")
        if key == "experiment":
            key = "+experiment"
        elif "." in key and key.partition(".")[0] in custom:
            key = f"++{key}"
        tidied.append(key + equals + _quoted(value))
    return tidied


def _quoted(value: str) -> str:
    """Quote the parts of a value that Hydra's grammar refuses, as in `Bob's data.csv` or `weight(kg)`."""
    if value == ",":
        return "','"
    if _HYDRA_CALL.fullmatch(value) or re.search(r"""\$\{|^\{|\\$|\\,|(^|[,\[])\s*['"]""", value):
        return value
    if listed := re.fullmatch(r"\[((?:[^\[\]{}]|(?<=[^,\[])\[[^\[\],]*\])*)\]", value):
        return f"[{_quoted(listed[1])}]"
    if re.search(r"(^|,)\s*[\[{].*[\]}]\s*(,|$)", value):
        return value
    # A comma parts the items of a list or a sweep, unless it lies within brackets.
    items = re.split(r",(?![^()]*\))", value)
    odd = re.compile(r"[^A-Za-z0-9_ /:\-+.$%*@?|\\]")
    return ",".join(
        "'{}'".format(item.strip().replace("'", "\\'")) if odd.search(item) else item for item in items
    )


def unquoted(value: str) -> str:
    """Return a value without the pair of quotes around it, if it has one."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def compose(hydra: Hydra, name: str, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
    """Compose the named config with its `hydra` node. Raises BadInput."""
    try:
        return hydra.compose_config(name, overrides, run_mode=mode, from_shell=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        problem = _explain(error, hydra, name, overrides)
    # Hydra leaves a swept group at its default here, which may lack a key that all the swept options have.
    first_options = [_first_option(item) for item in overrides]
    if mode == RunMode.MULTIRUN and first_options != overrides:
        return compose(hydra, name, first_options, mode)
    raise BadInput(problem)


def _first_option(override: str) -> str:
    """Turn a sweep over a group, such as `model=cnn,resnet`, into its first option. Return any other as it is."""
    key, _, value = override.partition("=")
    is_swept_group = key.lstrip("+") in GROUPS and re.fullmatch(r"[\w/.-]+(,[\w/.-]+)+", value)
    return override.partition(",")[0] if is_swept_group else override


def _explain(error: Exception, hydra: Hydra, name: str, overrides: list[str]) -> str:
    """Turn an error from composing a config into a sentence that names the cause and the fix."""
    text = str(error)
    if isinstance(error, OverrideParseException):
        return f"""{error.override} cannot be read. Write key=value, and quote an odd value: "key='a, b'"."""
    if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if option in _EXTRAS:
            return f"{group}={option} needs an extra. In macml-train's folder: pip install '.[{option}]'"
        return f"{option} is not an option of {group}.{suggestion(option, hydra.config_loader.get_group_options(group))}"
    if found := re.search(r"Could not override '([^']+)'", text):
        return _unknown_key(found[1], _without_values(hydra, name, overrides))
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return text.split("\nConfig search path")[0].strip()
    key = str(cause.full_key or cause.key or "")
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and dataclasses.is_dataclass(
        cause.object_type
    ):
        prefix = key.removesuffix(str(cause.key))
        valid = [prefix + field.name for field in dataclasses.fields(cause.object_type)]
        return f"{key} is not a setting.{suggestion(key, valid)}"
    if found := re.search(r"Error merging override \+*([^=]+)=", text):
        key = found[1]
    return wrong_type(key, cause)


def wrong_type(key: str, error: Exception) -> str:
    """Say which kind of value a key takes, given the error with which OmegaConf refused another."""
    reason = str(error).splitlines()[0].rstrip(".")
    wanted = {"Integer": "a whole number", "Float": "a number", "bool": "true or false"}
    if found := re.match(r"Value '(.*?)'.* (Integer|Float|bool)", reason):
        return f"{key} must be {wanted[found[2]]}, not {found[1]}."
    if "List" in reason:
        return f"{key} must be a list, as in '{key}=[a,b]'."
    return f"{key} cannot take that value: {reason}."


def _without_values(hydra: Hydra, name: str, overrides: list[str]) -> DictConfig:
    """Compose only the chosen groups, to look in them for the key that was meant."""
    choices = [item for item in overrides if item.partition("=")[0].lstrip("+") in GROUPS]
    try:
        return hydra.compose_config(name, choices, run_mode=RunMode.RUN)
    except HydraException:
        return hydra.compose_config("config", [], run_mode=RunMode.RUN)


def _unknown_key(key: str, config: DictConfig) -> str:
    """Say that a key is not a setting, and suggest the one that was probably meant."""
    valid = [*GROUPS, "resume", *dotted_keys(OmegaConf.to_container(config))]
    group, _, leaf = key.rpartition(".")
    siblings = [known for known in valid if known.rpartition(".")[0] == group]
    by_leaf = {known.rpartition(".")[2]: known for known in reversed(valid) if not known.startswith("hydra.")}
    aliases = {"lr": "learning_rate"}
    near = suggestion(leaf, [known.rpartition(".")[2] for known in siblings], listed=0)
    if near and leaf not in by_leaf:
        hint = near.replace("mean ", f"mean {group}.") if group else near
    elif aliases.get(leaf, leaf) in by_leaf:
        hint = f" Did you mean {by_leaf[aliases.get(leaf, leaf)]}?"
    elif siblings and group:
        option = config.hydra.runtime.choices.get(group)
        owner = f"{group}={option}" if option else group
        hint = f" The keys of {owner} are {', '.join(known.rpartition('.')[2] for known in siblings)}."
    else:
        hint = suggestion(key, valid)
    if group in ("optimizer", "loss") or config.hydra.runtime.choices.get(group) == "custom":
        hint += f" To pass a further argument, write +{key}=VALUE."
    return f"{key} is not a setting.{hint}"


def dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every key in nested dicts, groups included."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield f"{prefix}{key}"
            yield from dotted_keys(value, f"{prefix}{key}.")
