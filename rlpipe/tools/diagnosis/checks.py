"""The list of checks, and running them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rlpipe.run.verdict import Finding
from rlpipe.tools.diagnosis import environment, learning, symptoms
from rlpipe.tools.diagnosis.evidence import Evidence, Skip
from rlpipe.utils.errors import RunError, UsageError


def failed(evidence: Evidence) -> Finding | None:
    """The run ended with an error, other than that of diverging."""
    if evidence.summary.get("status") != "failed" or learning.stopped_by_divergence(evidence):
        return None
    text = f"The run ended at {evidence.clock.unit} {evidence.count(evidence.clock.counter):,} with"
    return Finding("failed", f"{text} {evidence.summary.get('error')}", "Fix that error, and resume the run.")


CHECKS: list[Callable[[Evidence], Finding | None]] = [
    failed,
    symptoms.limit_not_met,
    environment.endless_episodes,
    environment.actions_do_nothing,
    environment.uninformative_observations,
    environment.no_reward,
    learning.diverged,
    learning.updates_too_large,
    environment.hidden_state,
    environment.short_horizon,
    learning.updates_too_small,
    symptoms.collapsed,
    symptoms.worse_than_random,
    symptoms.no_progress,
]
"""The checks, in the order of their findings: faults of the env, then of the settings, and then symptoms."""


@dataclass
class Diagnosis:
    """The result of `rlpipe.diagnose`. Print it for a report."""

    findings: list[Finding] = field(default_factory=list)
    """What is wrong with the run, with the likeliest cause first. It is empty for a healthy run."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each check that could not apply, by its name."""
    trial: str = ""
    """With `try_remedies`, the table of each remedy's score beside that of the unchanged settings."""

    @property
    def skipped_lines(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            by_reason.setdefault(reason, []).append(name)
        return [f"Skipped {', '.join(names)}: {reason}." for reason, names in by_reason.items()]

    def __repr__(self) -> str:
        lines = [*map(str, self.findings)] or [
            f"No problem was found{' by the checks that ran' if self.skipped else ''}."
        ]
        return "\n".join([*lines, *self.skipped_lines, *(["", self.trial] if self.trial else [])])


def run_checks(evidence: Evidence) -> Diagnosis:
    """Run each of `CHECKS`. Of findings with the same code, the first is kept."""
    result = Diagnosis(evidence.findings)
    for check in CHECKS:
        name = getattr(check, "__name__", repr(check))
        try:
            finding = check(evidence)
        except (Skip, RunError) as reason:  # the env may fail here as it did in the run
            result.skipped[name] = str(reason).rstrip(".")
            continue
        if not isinstance(finding, Finding | None):
            raise UsageError(f"The check {name} returned {finding!r:.80}; have it return a Finding or None")
        if finding and all(finding.code != earlier.code for earlier in result.findings):
            result.findings.append(finding)
    return result
