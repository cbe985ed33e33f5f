"""The local classifier two-sample test at the observation."""

from typing import Any

from sbicompare.diagnostics.lc2st import LC2ST


class LC2STMetric:
    """The p-value of an amortised fit's L-C2ST."""

    name = "lc2st"
    title = "L-C2ST"
    record_type = LC2ST
    needs_reference = False
    columns = ("lc2st_p",)

    def get_values(self, score: LC2ST) -> tuple[Any, ...]:
        return (score.p_value,)

    def get_notes(self, score: LC2ST) -> list[str]:
        return [] if score.passed else [f"Fails L-C2ST at the observed data (p = {score.p_value:.2f})."]
