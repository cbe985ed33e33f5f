"""Simulation-based calibration."""

from typing import Any

from sbicompare.diagnostics.sbc import SBC


class SBCMetric:
    """Calibration, coverage and contraction over simulated datasets."""

    name = "sbc"
    title = "SBC"
    record_type = SBC
    needs_reference = False
    columns = ("sbc_passed", "sbc_verdict", "sbc_p", "sbc_failed_datasets", "lowest_coverage_90", "contraction")

    def get_values(self, score: SBC) -> tuple[Any, ...]:
        lowest_coverage = min(score.coverage(0.9).values())
        return score.passed, score.verdict, score.p_value, score.failed, lowest_coverage, score.mean_contraction

    def get_notes(self, score: SBC) -> list[str]:
        notes = []
        if not score.passed:
            notes.append(f"Fails SBC: {score.verdict}.")
        if score.failed:
            reason = max(score.failures, key=score.failures.__getitem__)
            notes.append(f"No posterior for {score.failed} of {score.datasets} SBC datasets. Most often: {reason}")
        return notes
