"""Groups expand to the model that one would write out by hand."""

import numpy as np
import pytest
import torch

import sbicompare as sc

GROUPED = """
    [groups]
    age = ["child", "65+"]
    [priors]
    beta = "LogNormal(-3, 0.5)"
    "rho[age]" = "Beta(2, 2)"
    [constants]
    "N[age]" = [200, 800]
    "contacts[age, age]" = [[10, 3], [2, 6]]
    [derived]
    "force[age]" = "beta * sum(contacts[age, j] * I[j] / N[j] for j in age)"
    [initial]
    "S[age]" = "N[age] - 5"
    "I[child]" = 5
    "I['65+']" = 2
    [transitions]
    "infection[age]" = "S[age] -> I[age] : force[age] * S[age]"
    "recovery[age]" = "I[age] -> : (0.3 + 0.1 * (age == child)) * I[age]"
    ageing = "S[child] -> S['65+'] : 0.01 * S[child]"
    [observe]
    "cases[age]" = "Poisson(rho[age] * infection[age] + 0.1)"
"""
BY_HAND = """
    [priors]
    beta = "LogNormal(-3, 0.5)"
    rho1 = "Beta(2, 2)"
    rho2 = "Beta(2, 2)"
    [initial]
    S1 = 195
    S2 = 795
    I1 = 5
    I2 = 2
    [transitions]
    infection1 = "S1 -> I1 : beta * (10 * I1 / 200 + 3 * I2 / 800) * S1"
    infection2 = "S2 -> I2 : beta * (2 * I1 / 200 + 6 * I2 / 800) * S2"
    recovery1 = "I1 -> : 0.4 * I1"
    recovery2 = "I2 -> : 0.3 * I2"
    ageing = "S1 -> S2 : 0.01 * S1"
    [observe]
    cases1 = "Poisson(rho1 * infection1 + 0.1)"
    cases2 = "Poisson(rho2 * infection2 + 0.1)"
"""
DATA = [[3, 2], [4, 6], [7, 9], [9, 14]]
THETA = [[0.08, 0.6, 0.8]]


@pytest.mark.parametrize("method", ['"exact"', '"tau-leap"\nstep = "1/4"', '"ode"'])
def test_a_grouped_model_has_the_likelihood_of_the_model_written_out(model, method):
    tasks = [model(f"{text}[simulation]\nmethod = {method}", DATA) for text in (GROUPED, BY_HAND)]
    assert tasks[0].prior.names == ("beta", "rho[child]", "rho[65+]")
    assert tasks[0].layout.columns == ("cases[child]", "cases[65+]")
    grouped, by_hand = (task.log_likelihood(THETA, 100_000, seed).item() for seed, task in enumerate(tasks))
    assert grouped == pytest.approx(by_hand, abs=1e-6 if "ode" in method else 0.06)


@pytest.mark.parametrize(
    "contents",
    [
        "10,3\n2,6\n",
        "child,65+\n10,3\n2,6\n",
        "65+,child\n6,2\n3,10\n",
        "\ufeff,65+,child\r\nchild,3,10\r\n65+,6,2\r\n",
    ],
)
def test_a_contact_matrix_from_a_file_is_matched_by_its_labels(model, tmp_path, contents):
    (tmp_path / "contacts.csv").write_text(contents, encoding="utf-8", newline="")
    task = model(GROUPED.replace("[[10, 3], [2, 6]]", '"contacts.csv"'))
    assert task.model.get_definition() == model(GROUPED).model.get_definition()


def test_data_in_long_form(model, tmp_path):
    (tmp_path / "data.csv").write_text("day,age,cases\n1,65+,2\n1,child,3\n2,child,4\n2,65+,6\n")
    assert model(GROUPED, tmp_path / "data.csv").observation.tolist() == DATA[:2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[200, 800]", "[200, 800, 1]", r"N\[age\]: expected lists of shape \[2\], not lists of shape \[3\]"),
        ("[2, 6]]", "[2]]", "rows have different lengths"),
        ("[[10, 3], [2, 6]]", '"absent.csv"', r"contacts\[age, age\]: cannot read absent.csv"),
        ("[[10, 3], [2, 6]]", '"N[age]"', "the key repeats age"),
        ("contacts[age, j]", "contacts[j]", r"force\[age\]: contacts takes 2 index"),
        ("for j in age", "for j in region", "Unknown group 'region'"),
        ("0.01 * S[child]", "0.01 * S[age]", "ageing: the index age is not bound"),
        ("0.01 * S[child]", "0.01 * S[adult]", r"S\[adult\] is not defined"),
        ('"I[child]"', '"I[age]"', r"I\[65\+\] is already defined by I\[age\]"),
    ],
)
def test_mistakes_in_groups_name_the_key_and_the_cause(model, old, new, message):
    with pytest.raises(sc.InputError, match=message):
        model(GROUPED.replace(old, new))


def make_metapopulation(age_count, region_count):
    return f"""
        [groups]
        age = {list(range(age_count))}
        region = {[f"r{index}" for index in range(region_count)]}
        [priors]
        beta = "Uniform(0, 1)"
        [constants]
        "contacts[a in age, b in age]" = "1 + (a == b)"
        [derived]
        "force[age, region]" = "sum(contacts[age, j] * I[j, k] / 1e6 for j in age for k in region if k != region)"
        [initial]
        "S[age, region]" = 1_000_000
        "I[age, region]" = 1000
        [transitions]
        "infection[age, region]" = "S[age, region] -> I[age, region] : beta * force[age, region] * S[age, region]"
        [observe]
        "cases[age, region]" = "Exact(infection[age, region])"
        [simulation]
        method = "tau-leap"
        step = 1
        [data]
        days = 1
    """


def test_16_age_groups_in_10_regions(model):
    cases = model(make_metapopulation(16, 10)).simulate(torch.full((20, 1), 0.5), seed=0)
    assert cases.shape == (20, 1, 160)
    assert cases.mean() == pytest.approx(-1e6 * np.expm1(-0.5 * 17 * 9 / 1000), rel=3e-4)


@pytest.mark.parametrize(
    ("age_count", "message"), [(100, "terms; the limit is 2,000,000"), (1000, "entries; the limit")]
)
def test_a_model_beyond_the_limits_is_refused_before_it_is_expanded(model, age_count, message):
    with pytest.raises(sc.InputError, match=message):
        model(make_metapopulation(age_count, 100))
