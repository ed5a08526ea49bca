"""The version of the installed macml-train package."""

from importlib import metadata

__version__: str = metadata.version("macml-train")
