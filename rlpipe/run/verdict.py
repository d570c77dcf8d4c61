"""The verdict on a run: its scores beside those of simple policies, and what was found wrong with it."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlpipe.utils.numbers import readable

FINAL, BEST, BASELINE, RANDOM = "final weights", "best weights", "baseline", "random play"


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a run."""

    code: str
    """A short name for the kind of problem, such as `diverged`."""
    evidence: str
    """What was measured."""
    remedy: str
    """What to do about it. `rlpipe diagnose --try` applies each `--set KEY=VALUE` in it."""

    def __str__(self) -> str:
        remedy = self.remedy.replace("--set ", "--set\0")  # so that each stays on one line, to be copied
        lines = [_wrapped(f"{self.code}: {self.evidence}", ""), _wrapped(f"Remedy: {remedy}", "  ")]
        return "\n".join(lines).replace("\0", " ")


@dataclass(frozen=True)
class Score:
    """The mean return of one policy on fresh episodes."""

    name: str
    """`final weights`, `best weights`, `baseline` or `random play`."""
    mean_return: float
    """The mean of the episode returns."""
    standard_error: float
    """The standard error of that mean."""
    episodes: int
    """The number of episodes."""
    is_default: bool = False
    """Whether these are the weights that `evaluate`, `load_policy` and `export` take by default."""
    cut: int = 0
    """The episodes that were cut because they did not end."""
    against: str = ""
    """In a game, the opponents."""

    @property
    def label(self) -> str:
        return f"{self.name} (default)" if self.is_default else self.name

    @property
    def error_text(self) -> str:
        return readable(self.standard_error) + (f" ({self.cut} episodes cut short)" if self.cut else "")


@dataclass(frozen=True)
class Verdict:
    """How a run turned out. Print it for a table of the scores, followed by the findings."""

    scores: list[Score]
    """The scores, all from the same episode seeds. There are none if nothing could be played."""
    findings: list[Finding]
    """The findings, with the likeliest cause first."""

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any]) -> Self | None:
        if not (stored := summary.get("verdict")):
            return None
        return cls([Score(**each) for each in stored["scores"]], [Finding(**each) for each in stored["findings"]])

    def __str__(self) -> str:
        lines = [*_score_table(self.scores), *map(str, self.findings)]
        if self.scores and not self.findings:
            lines.append("The quick checks found no problem.")
        return "\n".join(lines)


def _score_table(scores: Sequence[Score]) -> list[str]:
    if not scores:
        return []
    rows = [(each.label, readable(each.mean_return), each.error_text) for each in scores]
    left, right = (max(len(row[column]) for row in rows) for column in (0, 1))
    played = f"games against {scores[0].against}" if scores[0].against else "episodes"
    title = f"Mean return on {scores[0].episodes:,} fresh {played}, with its standard error:"
    return [title, *(f"  {label:<{left}}  {mean:>{right}} +/- {error}" for label, mean, error in rows)]


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent=indent, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
