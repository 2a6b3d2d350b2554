"""Separates a command's own options from the flags that set a recipe's settings."""

import argparse
from collections.abc import Mapping, Sequence
from typing import NoReturn

from onward.base.errors import UsageError
from onward.config.names import Flags, option


class CommandParser(argparse.ArgumentParser):
    """A parser whose complaints are onward's errors, and which leaves `--help` to its command."""

    def __init__(self, command: str, usage: str, description: str) -> None:
        super().__init__(f"onward {command}", f"%(prog)s {usage}", description, add_help=False, allow_abbrev=False)
        self.add_argument("-h", "--help", action="store_true", help="show this help")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def add_run_argument(self) -> None:
        self.add_argument("run", nargs="?", metavar="RUN", help="the run folder")  # `--help` may go without

    def add_checkpoint_options(self) -> None:
        self.add_argument(
            "--checkpoint",
            metavar="WHICH",
            help="best, last or a step; to average, best-k or steps as in 10,20 (default: the best, or else the last)",
        )
        self.add_argument(
            "--average", nargs="?", const=True, metavar="NAME", help="use the EMA or SWA weights, or those so named"
        )
        self.add_argument(
            "--accept-changes", action="store_true", help="go on although the recipe no longer builds the run's model"
        )
        self.add_trust_option()

    def add_trust_option(self) -> None:
        self.add_argument(
            "--trust-code", action="store_true", help="import the run's code, though you have not trained with it here"
        )

    def add_overwrite_option(self) -> None:
        self.add_argument("--overwrite", action="store_true", help="replace an output that is not this run's own")

    def split(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, Flags]:
        """Gives the command's options, and every other flag. A hyphen and an underscore in a name are the same."""
        own: list[str] = []
        flags: list[tuple[str, str | None]] = []
        seen: set[str] = set()
        waiting = list(reversed(arguments))
        while waiting:
            word = waiting.pop()
            if not word.startswith("--") or word == "--":
                own.append(word)
                continue
            spelled, equals, value = word[2:].partition("=")
            name = spelled.replace("-", "_")
            if name.endswith("+"):  # a new item of a list, whose arguments may be given afresh
                seen = {given for given in seen if not given.startswith(name[:-1] + ".")}
            elif name in seen:
                self.error(f"{option(name)} is given twice")
            seen.add(name)
            if option(name) in self._option_string_actions:
                own.append(option(name) + equals + value)
            elif equals:
                flags.append((name, value))
            else:
                flags.append((name, waiting.pop() if waiting and not waiting[-1].startswith("--") else None))
        return self.parse_args(own), flags

    def show_help(self, title: str = "", settings: Mapping[str, tuple[str, str]] | None = None) -> int:
        """Prints the help, with the placeholder and the description of each setting. Gives the exit status."""
        group = self.add_argument_group(title.replace("%", "%%"))
        for name, (placeholder, description) in (settings or {}).items():
            group.add_argument(option(name), metavar=placeholder, help=description.replace("%", "%%"))
        self.print_help()
        return 0
