"""The one exception that is shown as a sentence, with no traceback."""


class BadInput(ValueError):
    """A config, file or argument that cannot be used. The message names the cause and the fix."""
