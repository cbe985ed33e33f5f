"""A method by name or as an object, with its options."""

import dataclasses
import pkgutil
from dataclasses import dataclass
from typing import Any

from sbicompare.core.errors import InputError, make_unknown_name_error, validate_integer
from sbicompare.core.method import (
    Amortised,
    BudgetCheckingMethod,
    EmbeddingAwareMethod,
    Exact,
    Method,
    Sequential,
    StorableMethod,
    Summary,
)
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.inference.view import TaskView
from sbicompare.learning.training import validate_device
from sbicompare.methods.registry import METHODS
from sbicompare.tasks.task import Task

DEFAULT_BUDGET = 10_000
DEFAULT_ESS = 4000
MAX_BUDGET = 10**7
MAX_ESS = 10**6
MAX_EFFECTIVE_VALUES = 4 * 10**6
"""`ess` times the number of parameters. Methods hold about fifty times as many float64 values."""


@dataclass(frozen=True)
class MethodConfig:
    """A method, with its label and the two options that every method has. `sc.method` makes one."""

    label: str
    algorithm: Method
    summaries: str | Summary | None = None
    ess: int | None = None

    @property
    def exact(self) -> bool:
        return isinstance(self.algorithm, Exact)

    @property
    def amortised(self) -> bool:
        return isinstance(self.algorithm, Amortised)

    @property
    def registered_name(self) -> str | None:
        """Its name in the registry, if it is built in."""
        kind = type(self.algorithm)
        path = f"{kind.__module__.removeprefix('sbicompare.methods.')}:{kind.__name__}"
        return next((name for name, (location, _) in METHODS.items() if location == path), None)

    @property
    def storable(self) -> bool:
        """Whether its fits are arrays and JSON."""
        return self.registered_name is not None and isinstance(self.algorithm, StorableMethod)

    def describe_options(self) -> str:
        """The method and its settings, in the form of a call."""
        settings = _get_options(self.algorithm) | {"summaries": self.summaries, "ess": self.ess}
        arguments = (
            f"{name}={value!r}" if isinstance(value, str | int | float) else f"{name}=<{type(value).__name__}>"
            for name, value in settings.items()
            if value is not None
        )
        return f"{self.registered_name or type(self.algorithm).__name__}({', '.join(arguments)})"

    def describe_inputs(self, task: Task) -> str:
        """What the method reads of the task's observation."""
        if self.exact:
            return "the likelihood"
        view = TaskView(task, self.summaries)
        if view.summary:
            return f"{view.name} summaries"
        problem = view.make_problem()
        ignored = isinstance(self.algorithm, EmbeddingAwareMethod) and not self.algorithm.uses_embedding(problem)
        return "the data and an embedding" if task.embedding and not ignored else "the data"

    def check_device(self) -> None:
        """Call it where the method runs, and before seeding: a GPU's generator exists only once it has been used."""
        validate_device(_get_options(self.algorithm).get("device", "cpu"))

    def resolve_budget(self, budget: object) -> int:
        """The number of simulations, which is 0 for an exact method."""
        if self.exact:
            if budget is not None:
                raise InputError(f"{self.label} is exact, so it has no budget. It runs to the `ess` that you ask for.")
            return 0
        count = validate_integer("budget", DEFAULT_BUDGET if budget is None else budget, 1, MAX_BUDGET)
        if isinstance(self.algorithm, BudgetCheckingMethod):
            self.algorithm.check_budget(count)
        return count

    def resolve_ess(self, ess: int | None, prior: Prior) -> int:
        """`ess` if it is given, or else the method's option, or else the default."""
        return validate_ess((self.ess or DEFAULT_ESS) if ess is None else ess, prior)


def validate_ess(ess: object, prior: Prior, minimum: int = 10) -> int:
    """`ess` as an int, if it is within the limits for this many parameters."""
    maximum = min(MAX_ESS, max(DEFAULT_ESS, MAX_EFFECTIVE_VALUES // len(prior.names)))
    return validate_integer(f"ess, with {len(prior.names)} parameter(s),", ess, minimum, maximum)


def _get_options(algorithm: Any) -> dict[str, Any]:
    fields = dataclasses.fields(algorithm) if dataclasses.is_dataclass(algorithm) else ()
    return {field.name: getattr(algorithm, field.name) for field in fields if field.init}


def configure_method(
    method: Any,
    *,
    label: str | None = None,
    summaries: str | Summary | None = None,
    ess: int | None = None,
    **options: Any,
) -> MethodConfig:
    """A method object, which works wherever a name does.

    Arguments:
        method: A name from `sbicompare list`, or an object that follows a protocol in docs/extending.md.
        label: Its name in tables and figures.
        summaries: A name that the task offers, "raw", or a function from datasets [n, ...] to [n, k]. "likelihood"
            gives a network the summaries of a learned likelihood, and adds "(hybrid)" to the label.
        ess: The number of effective draws to aim for, 4,000 by default.
        options: Values for the fields of the method's dataclass.
    """
    if isinstance(method, MethodConfig):
        label, summaries, ess = label or method.label, summaries or method.summaries, ess or method.ess
        method = method.algorithm
    elif isinstance(method, str):
        if method not in METHODS:
            raise make_unknown_name_error("method", method, METHODS)
        with use_seed(0):  # importing sbi draws from `random`
            label, method = label or method, pkgutil.resolve_name(f"sbicompare.methods.{METHODS[method][0]}")()
    if isinstance(method, type) or not isinstance(method, Amortised | Sequential | Exact):
        raise InputError(f"A method is a name, or an object with a fit, run or sample function, not {method!r}.")
    label = str(label or getattr(method, "name", type(method).__name__))
    for option in options.keys() - _get_options(method).keys():
        raise make_unknown_name_error(f"option of {label},", option, [*_get_options(method), "ess", "summaries"])
    if not (summaries is None or isinstance(summaries, str) or callable(summaries)):
        raise InputError(f"summaries must be one name or a function, not {summaries!r}.")
    if summaries == "likelihood" and "likelihood_summaries" in _get_options(method):
        summaries, options = "raw", options | {"likelihood_summaries": True}
    if options.get("likelihood_summaries") and "hybrid" not in label.lower():
        label += " (hybrid)"
    if summaries is not None and isinstance(method, Exact):
        raise InputError(f"{label} is exact, so it uses all of the data and takes no summaries.")
    algorithm: Any = method
    ess = None if ess is None else validate_integer("ess", ess, 10, MAX_ESS)
    return MethodConfig(label, dataclasses.replace(algorithm, **options) if options else algorithm, summaries, ess)
