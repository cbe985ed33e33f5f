"""The model files that the benchmarks time, each with a point at which its likelihood is evaluated."""

from pathlib import Path

import sbicompare as sc

CHECK_POINTS = {
    "seit4l": [6.36, 1.33, 2.14, 0.47, 11.8, 0.69],
    "predator_prey": [0.5, 0.0025, 0.3],
    "seasonal_sirs": [0.9, 0.2, 0.5],
    "consett": [3.62925, 2, 0.055694, 0.612564, 10],
    "ebola": [1.9045, 0.2362],
    "measles": [56.8, 0.554, 0.488],
    "age_groups": [0.06, 0.3, 0.3],
    "lynx-hare": [0.55, 0.028, 0.8, 0.024, 34, 5.9, 0.25, 0.25],
    "robertson": [0.04],
}


def get_source(name: str) -> str:
    """The path of a model file in models/, or else the name of a built-in task."""
    path = Path(__file__).parent / "models" / f"{name}.toml"
    return str(path) if path.exists() else name


def load_task(name: str) -> sc.Task:
    """The task, with data simulated at its check point if it has none."""
    task = sc.get_task(get_source(name))
    return task if task.has_observation else task.observe(task.simulate([CHECK_POINTS[name]], seed=0)[0])
