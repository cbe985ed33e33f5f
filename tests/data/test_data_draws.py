import numpy as np
import pandas
import pytest

import sbicompare as sc
from sbicompare.data.draws import read_draws


@pytest.mark.parametrize(
    "text",
    [
        "b,a\n2,1.5\n4,3\n6,5\n",
        "# model = m\nlp__,a,b\n# Adaptation terminated\n# 1, 1\n-1,1.5,2\n-1,3,4\n-1,5,6\n# \n#  Elapsed Time: 1 s\n",
        "# a b\n1.5e+00 2.0e+00\n3.0e+00 4.0e+00\n5.0e+00 6.0e+00\n",
        "  a\t  b\n1.5   2\n  3 \t 4\n  5   6  \n",
        '"a" "b"\n"1" 1.5 2\n"2" 3 4\n"a" "b"\n"1" 5 6\n',
        "a,b\n1/day,mm\n1.5,2\n3,4\na,b\n1/day,mm\n5,6\n",
        "a,b\n-,-\n1.5,2\n3,4\n5,6\n",
        "a;b\n1,5;2\n3;4\n\n5;6\n",
    ],
)
def test_draws_from_other_tools(tmp_path, text):
    (tmp_path / "draws.csv").write_text(text)
    draws = read_draws(tmp_path / "draws.csv", ["a", "b"])
    assert draws.values.tolist() == [[1.5, 2], [3, 4], [5, 6]] and draws.weights is None


@pytest.mark.parametrize(
    ("name", "weights"), [("weight", [1, 3]), ("w", [0.25, 0.75]), (".log_weight", np.log([1, 3]) - 2000)]
)
def test_weights_are_read(name, weights):
    draws = read_draws(pandas.DataFrame({name: weights, "a": [1, 2]}), ["a"])
    assert draws.weights / draws.weights.sum() == pytest.approx([0.25, 0.75])


def test_parameter_named_like_a_weight_is_a_parameter():
    assert read_draws({"weight": [1, 2], "w": [3, 4]}, ["w", "weight"]).weights is None


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"w": [1, 3]}, "'w' could hold weights"),
        ({"weight": [1, -3]}, "must not be negative"),
        ({"weight": [1, 3], "log_weight": [0, 1]}, "could all be weights"),
        ({"a": [1, None]}, "line 2 has no finite value for 'a'"),
    ],
)
def test_ambiguous_draws_are_refused(columns, message):
    with pytest.raises(sc.InputError, match=message):
        read_draws({"a": [1, 2]} | columns, ["a"])


def test_score_uses_the_weights(gaussian):
    """Importance samples from N(0, 1.5^2) for the posterior N(0.8 x, 0.2)."""
    draws, mean = np.random.default_rng(0).normal(0, 1.5, (10_000, 2)), np.array([0.8, -0.4])
    weights = np.exp((-((draws - mean) ** 2) / 0.4 + draws**2 / 4.5).sum(1))
    frame = pandas.DataFrame({"b": draws[:, 1], "weight": weights, "a": draws[:, 0]})
    (entry,) = sc.score(gaussian, frame).entries
    assert entry.posterior.mean.tolist() == pytest.approx(mean, abs=0.05)
    assert entry.c2st.accuracy < 0.55
