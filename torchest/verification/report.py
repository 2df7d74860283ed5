"""What `verify` has found."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

CHECKS = ("repeat", "replicas", "micro_batches", "resume", "export")
EVALUATION = "evaluation"  # a further check, for a job that has an `EvalSpec`

Status = Literal["ok", "FAIL", "skip"]
Result = tuple[Status, str]


class Finding(NamedTuple):
    """The result of one check.

    Attributes:
        check: Its name: `repeat`, `replicas`, `micro_batches`, `resume`, `export` or
            `evaluation`.
        status: `"ok"`, `"FAIL"`, or `"skip"` if the check does not apply to this job.
        text: What was compared. After a failure it also gives the likely cause and the fix.
    """

    check: str
    status: Status
    text: str

    def __str__(self) -> str:
        return f"{self.status:<6}{self.check:<15}{' '.join(self.text.split())}"


@dataclass(frozen=True)
class Report:
    """The findings of `verify`. It is true if no check has failed, so `assert` works on it.

    Attributes:
        findings: One for each check, by its name.
        warnings: What torchest logged about the job, apart from what the findings say.
    """

    findings: dict[str, Finding]
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether no check has failed."""
        return all(finding.status != "FAIL" for finding in self.findings.values())

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return "\n".join([*map(str, self.findings.values()), *warnings])
