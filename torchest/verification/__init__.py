"""Tries torchest's promises on the user's own job."""

from torchest.verification.checks import verify
from torchest.verification.report import Finding, Report

__all__ = ["Finding", "Report", "verify"]
