"""Figure 4. Calibration on the outbreak's model: SBC bands, coverage and contraction, over 500 datasets."""

from common import DEFAULT_METHODS, Experiment

from sbicompare.plots.figures import coverage_figure, sbc_figure


def main() -> None:
    """Write both figures, and the table of p-values, contraction and coverage."""
    experiment = Experiment.from_command_line(__doc__)
    methods = ("prior", "rejection-abc", "npe") if experiment.quick else ("prior", *DEFAULT_METHODS)
    results = experiment.run_study(
        "seit4l", methods, experiment.budget, "sbc", datasets=20 if experiment.quick else 500
    )
    (comparison,) = results.comparisons
    experiment.save_figure("calibration", sbc_figure(comparison), label_panels=False)
    experiment.save_figure("coverage", coverage_figure(comparison))
    rows = [
        {
            "method": entry.method,
            "sbc_p": entry.sbc.p_value,
            "failed": entry.sbc.failed,
            "contraction": entry.sbc.mean_contraction,
        }
        | {f"{name} 90%": coverage for name, coverage in entry.sbc.coverage(0.9).items()}
        for entry in comparison.ranked
        if entry.sbc
    ]
    experiment.write_table("calibration", rows)


if __name__ == "__main__":
    main()
