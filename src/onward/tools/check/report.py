"""What a check finds."""

from dataclasses import dataclass

from onward.base.secrets import masked

KINDS = (
    *("setup", "review", "monitor", "hook", "evaluation", "loss", "gradient", "optimizer", "leak", "data", "resume"),
    *("accumulation", "capture"),
)


@dataclass(frozen=True)
class Finding:
    """Describes one thing that `Trainer.check` found to be wrong, or perhaps wrong.

    Attributes:
        kind: What it concerns, such as "resume" or "leak".
        problem: What was seen, and where.
        advice: What to do about it.
        fault: False for a warning: something that may well be meant.
    """

    kind: str
    problem: str
    advice: str
    fault: bool = True

    def __str__(self) -> str:
        return masked(f"{'fault' if self.fault else 'warning'} [{self.kind}] {self.problem}\n    {self.advice}")


@dataclass(frozen=True, repr=False)
class CheckReport:
    """`Trainer.check` returns this report. Print it to read the findings.

    Attributes:
        findings: The faults, and then the warnings.
        scope: What was rehearsed, in words.
    """

    findings: tuple[Finding, ...]
    scope: str

    @property
    def ok(self) -> bool:
        """This is true if no fault was found. There may still be warnings."""
        return not any(finding.fault for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        faults = sum(finding.fault for finding in self.findings)
        verdict = f"{counted(faults, 'fault')}, {counted(len(self.findings) - faults, 'warning')}; {self.scope}"
        return "\n".join([*map(str, self.findings), verdict])


def counted(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"
