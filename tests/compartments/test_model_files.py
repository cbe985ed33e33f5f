"""Parsing of model files: expressions, error messages and the canonical definition."""

import contextlib
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import sbicompare as sc
from sbicompare.tasks.builtin.epidemics import FILES

# Set EXAMPLES to a few thousand, to fuzz.
examples = settings(max_examples=int(os.environ.get("EXAMPLES", 40)), derandomize=True, deadline=None, database=None)


DEATH_MODEL = """
    [priors]
    rate = "Uniform(0, 5)"
    [initial]
    X = 20
    [transitions]
    death = "X -> : rate * X"
    [observe]
    y = "Binomial(X, 1)"
"""
TAU_LEAP = '[simulation]\nmethod = "tau-leap"\nstep = 0.5\n'
EXPRESSIONS = [
    "-a + 2 * X - a / X",
    "X ** a + X ** 2 + a % 0.4 + (X - 9) % 4",
    "exp(a * X / 9) + log(X) + sqrt(X) + tanh(X - 7)",
    "sin(X) * cos(a * X) + abs(a - X) + floor(X / a) + round(X / a)",
    "min(X, 4 * a) + max(X, 4 * a) + (X < 7) + 2 * (X <= 7) + 4 * (X > a) + 8 * (X >= 8) + 16 * (X == 7) + (X != 7)",
]


def evaluate_in_python(expression, a):
    functions = {name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "floor")}
    return eval(expression, {"a": a, "X": 7.0, **functions})


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_constants_the_interpreter_and_the_generated_kernel_agree_with_python(model, expression):
    task = model(
        f"""
        [priors]
        a = "Uniform(1, 2)"
        [constants]
        folded = "{expression.replace("X", "7").replace("a ", "1.3 ").replace("a)", "1.3)")}"
        [initial]
        X = 7
        [transitions]
        birth = "-> : 200 * ({expression})"
        [observe]
        constant = "Exact(folded)"
        interpreted = "Exact({expression})"
        generated = "Exact(birth)"
        [data]
        days = 1
        """
    )
    x = task.simulate([[1.3], [1.9]] * 200, seed=0).reshape(200, 2, 3).numpy()
    expected = np.array([evaluate_in_python(expression, a) for a in (1.3, 1.9)])
    np.testing.assert_allclose(x[0, :, :2], [[expected[0], expected[0]], [expected[0], expected[1]]], rtol=1e-12)
    assert (abs(x[:, :, 2].sum(0) - 40_000 * expected) < 4 * np.sqrt(40_000 * expected)).all()


FRAGMENTS = [
    *"()[]\"'=,:+-*/.\n#_ 0",
    "->",
    "**",
    "1e999",
    "nan",
    "inf",
    "S",
    "t",
    "true",
    "exp(",
    "{}",
    "\0",
    "é",
    "9" * 400,
]


@examples
@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 12), st.sampled_from(["", *FRAGMENTS])), max_size=3))
def test_a_mangled_model_file_loads_or_is_refused(edits):
    text = (FILES / "seit4l.toml").read_text(encoding="utf-8")
    text = text[text.index("[priors]") : text.index("[data]")]
    for index, length, fragment in edits:
        text = text[: index % len(text)] + fragment + text[index % len(text) + length :]
    with tempfile.TemporaryDirectory() as directory, contextlib.suppress(sc.InputError):
        (path := Path(directory) / "model.toml").write_text(text, encoding="utf-8")
        assert sc.get_task(path).prior.sample(2, seed=0).shape[0] == 2


@pytest.mark.parametrize(
    "rate", ["(" * 10_000 + "I" + ")" * 10_000, "I" + " + I" * 10_000, "-" * 10_000 + "I"], ids=len
)
def test_an_absurd_expression_is_refused(model, rate):
    with pytest.raises(sc.InputError, match="recovery"):
        model(
            f'[priors]\na = "Beta(1, 1)"\n[initial]\nI = 1\n[transitions]\nrecovery = "I -> : {rate}"\n'
            '[observe]\ny = "Poisson(a)"'
        )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rate * X", "rat * X", r"\[transitions\] death: Unknown name 'rat'. Did you mean 'rate'"),
        ("rate * X", "__import__('os').getcwd()", "death: this kind of syntax"),
        ("rate * X", "eval(X)", "Unknown function 'eval'"),
        ("rate * X", "rate * ", "death: cannot read"),
        ("rate * X", "-" * 500 + "X", "nested"),
        ("rate * X", "(" * 10_000 + "X" + ")" * 10_000, "longer than"),
        ("X -> :", "Z -> :", r"Z has no size in \[initial\]"),
        ("X -> :", "X :", "expected the form"),
        ("Uniform(0, 5)", "Uniform(5, 1)", r"\[priors\] rate: its lower bound"),
        ("Uniform(0, 5)", "Uniform(5)", "wrong arguments"),
        ("Uniform(0, 5)", "Unifrom(0, 5)", "Did you mean 'Uniform'"),
        ("Binomial(X, 1)", "Binomial(X)", r"\[observe\] y: expected Binomial\(trials, probability\)"),
        ("X = 20", "X = -1", r"\[initial\] X: a size is a whole number"),
        ("X = 20", "X = 20\nrate = 1", r"already used in \[priors\]"),
        ("[observe]", "[observed]", "Did you mean 'observe'"),
        ("X = 20", "X = ", "line 5"),
        ("X = 20", "X[age] = 20", "needs quotes"),
        ("X = 20", '"X[age]" = 20', r"\[initial\] X\[age\]: Unknown group 'age'"),
        ("X = 20", 'X = 20\nY = "X"', r"\[initial\] Y: it cannot depend on a compartment"),
        ("rate * X", "rate * death", "death: it cannot depend on a transition's count"),
        ("rate * X", "X * gamma_noise(1)", 'death: gamma_noise needs method = "tau-leap"'),
        ("rate * X", "X * (t > 2014-10-12)", r"death: the date 2014-10-12 needs start in \[data\]"),
        ("rate * X", "X * (t > 2014-13-12)", "not a valid date"),
        ("rate * X", "X * (t > 12/10/2014)", "looks like a date"),
        ("rate * X", "X * (t == 3)", "for an instant only"),
        ("Uniform(0, 5)", "Uniform(0, X)", r"\[priors\] rate: X is in \[initial\], and is not yet defined"),
        ("[observe]", "[data]\nstart = 2024-03-01T12:00:00\n[observe]", "cannot have a time of day"),
        ("[observe]", '[data]\nunit = "weeks"\n[observe]', r"\[data\] unit: .* Did you mean 'week'"),
        ("[observe]", "[data]\ncumulative = 3\n[observe]", r"\[data\]: cumulative must be"),
        ("[observe]", '[covariates]\nterm = "step"\n[observe]', r"\[covariates\] file: it is required"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_a_file_name_the_key_and_the_cause(model, old, new, message):
    with pytest.raises(sc.InputError, match=message):
        model(DEATH_MODEL.replace(old, new))


def test_without_groups_a_series_may_have_brackets_in_its_name(model):
    assert model(DEATH_MODEL.replace("y =", '"cases [total]" =')).model.columns == ("cases [total]",)


def test_names_are_normalised(model):
    micro, mu = "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"
    expected = model(DEATH_MODEL, [0, 0]).simulate([[0.5]], seed=0)
    for used in (micro, mu):
        text = DEATH_MODEL.replace("rate =", f'"{micro}" =').replace("rate *", f"{used} *").replace("X =", '"\ufb01" =')
        task = model(text.replace("X", "\ufb01"), [0, 0])
        assert task.prior.names == (micro,) and torch.equal(task.simulate([[0.5]], seed=0), expected)


@pytest.mark.parametrize(("unit", "expected"), [("day", 15), ("week", 3), ("year", 1 + 14 / 365.25)])
def test_a_date_stands_for_its_model_time(model, unit, expected):
    text = DEATH_MODEL.replace("Binomial(X, 1)", "Exact(closure + 100 * 2024-03-15)")
    task = model(
        f'{text}[constants]\nclosure = 2024-03-15\n[data]\nstart = 2024-03-01T00:00\nunit = "{unit}"\ndays = 1'
    )
    assert task.simulate([[1.0]], seed=0).item() == pytest.approx(101 * expected)
    assert task.model.time_unit == unit


def test_the_data_section_says_how_to_read_the_file(model, tmp_path):
    (tmp_path / "data.csv").write_text("biweek,country,total\n1,A,2.1\n1,B,9\n2,A,6.9\n2,B,9\n")
    options = (
        'time_column = "biweek"\nwhere = {country = "A"}\ncolumns = {y = "total"}\ncumulative = true\nround = true'
    )
    assert model(f'{DEATH_MODEL}[data]\nfile = "data.csv"\n{options}').observation.tolist() == [2, 5]


def test_priors_and_outputs_are_float64(model):
    task = model(
        DEATH_MODEL.replace("Uniform(0, 5)", "Normal(2459000.3, 0.05)")
        .replace("Binomial(X, 1)", "Exact(rate)")
        .replace("rate * X", "X"),
        [0],
    )
    theta = task.prior.sample(4000, seed=0)
    assert stats.kstest(theta[:, 0], stats.norm(2459000.3, 0.05).cdf).pvalue > 0.001
    assert torch.equal(task.simulate(theta, seed=0), theta)


def test_a_prior_can_use_earlier_parameters(model):
    priors = """spread = "Uniform(1, 2)"
        "risk[age]" = "LogNormal(0, spread / 2)"
        rate = "TruncatedNormal(0, 1, low=risk[old])" """
    text = DEATH_MODEL.replace('rate = "Uniform(0, 5)"', priors) + '[groups]\nage = ["young", "old"]'
    task = pickle.loads(pickle.dumps(model(text, [0])))
    assert task.prior.names == ("spread", "risk[young]", "risk[old]", "rate")
    spread, young, old, rate = task.prior.sample(4000, seed=0).T
    assert stats.kstest(young.log() / (spread / 2), "norm").pvalue > 0.001 and (rate >= old).all()
    fixed = task.fix(spread=0.2).prior.sample(4000, seed=0)
    assert stats.kstest(fixed[:, 0].log() / 0.1, "norm").pvalue > 0.001
    replaced = task.with_prior(spread=stats.uniform(0.2, 1e-9)).prior.sample(4000, seed=0)
    assert stats.kstest(replaced[:, 1].log() / 0.1, "norm").pvalue > 0.001


def test_the_definition_is_a_fixed_description_of_the_meaning(model):
    text = DEATH_MODEL.replace("rate * X", "rate * X / N") + "[constants]\nN = 4\nupper = 5\n"
    expected = (
        ("parameters", ("rate",)),
        ("constants", (("N", 4.0),)),
        ("initial", (("X", (), 20.0),)),
        ("transitions", (("death", (), (((1, "X"),), (), ("divide", ("multiply", "rate", "X"), "N"))),)),
        ("observe", (("y", (), ("Binomial", ("X", 1.0))),)),
        ("method", ("exact",)),
    )
    assert model(text).model.get_definition() == expected
    reformatted = (
        text.replace("(0, 5)", "(1, upper)").replace("N = 4", 'N = "2 + 2" # four').replace("rate * X", "(rate*X)")
    )
    assert model(reformatted).model.get_definition() == expected
    for changed in (text.replace("N = 4", "N = 5"), text.replace("X = 20", "X = 21"), text + TAU_LEAP):
        assert model(changed).model.get_definition() != expected
