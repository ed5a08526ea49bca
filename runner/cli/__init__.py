"""The commands: the only code that parses arguments or exits."""
