"""Say why a run does not learn. `CHECKS` is the list of checks, to which you can add your own."""

from rlpipe.run.verdict import Finding
from rlpipe.tools.diagnosis.checks import CHECKS, Diagnosis
from rlpipe.tools.diagnosis.evidence import Evidence, Skip
from rlpipe.tools.diagnosis.play import Trace

__all__ = ["CHECKS", "Diagnosis", "Evidence", "Finding", "Skip", "Trace"]
