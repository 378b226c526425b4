"""How an engine, a solver and a plan are picked."""

import dataclasses

import pytest

from jaxdnn import UnsupportedError
from jaxdnn.engines import choice
from jaxdnn.engines.device import CPU, H100
from jaxdnn.engines.solver import Plan, Solver
from jaxdnn.problems.conv import ConvProblem, Role
from tests.conv_cases import LAYERS
from tests.toolchains import needs_wgmma

PROBLEM = LAYERS[0].problem(Role.FPROP)


@dataclasses.dataclass(frozen=True)
class PricedPlan(Plan):
    price: float
    workspace_bytes = 0

    @property
    def seconds(self):
        return self.price

    def run(self, *operands):
        raise AssertionError("choosing must run nothing")


@dataclasses.dataclass
class Offer(Solver):
    name: str
    prices: tuple = (1,)
    refuses: str | None = None
    weak: str | None = None
    problem_type: type = ConvProblem

    def refusal(self, problem, device):
        return self.refuses

    def weakness(self, problem, device):
        return self.weak

    def plans(self, problem, device):
        return [PricedPlan(problem, device, price) for price in self.prices]


@pytest.fixture
def register(monkeypatch):
    choice.choose.cache_clear()
    yield lambda *solvers: monkeypatch.setattr(choice, "SOLVERS", solvers)
    choice.choose.cache_clear()


def picked(engine=None):
    chosen = choice.choose(PROBLEM, CPU, engine)
    return chosen.engine, chosen.solver, chosen.plan and chosen.plan.seconds


def test_the_cheapest_plan_wins_and_then_the_earlier_solver(register):
    register(Offer("a", (3,)), Offer("b", (4, 2)), Offer("c", (2,)), Offer("d", refuses="no"))
    assert picked() == ("native", "b", 2)
    assert picked("deterministic") == ("deterministic", "b", 2)
    assert picked("xla") == ("xla", None, None)


def test_only_the_default_falls_back(register):
    register(Offer("a", refuses="too wide"), Offer("b", refuses="too tall"))
    assert picked() == ("xla", None, None)
    assert choice.choose(PROBLEM, CPU).reason == "a: too wide; b: too tall"
    with pytest.raises(UnsupportedError, match=rf"(?s){PROBLEM.label}.*a: too wide.*b: too tall"):
        picked("native")


def test_a_weak_solver_runs_only_for_a_named_engine(register):
    register(Offer("a", weak="untuned"))
    assert picked() == ("xla", None, None)
    assert picked("native") == ("native", "a", 1)


def test_a_forced_solver_runs_or_gives_its_reason(register):
    register(Offer("a"), Offer("b", (7, 5, 6)), Offer("c", refuses="too wide"))
    assert picked("native/b") == ("native", "b", 5)
    assert picked("native/b/2") == ("native", "b", 7)
    with pytest.raises(UnsupportedError, match="only 3 plans"):
        picked("native/b/3")
    with pytest.raises(UnsupportedError, match="c: too wide"):
        picked("native/c")


def test_a_forced_solver_binds_only_its_own_kind_of_problem(register):
    register(Offer("a", (2, 1)), Offer("other", problem_type=str))
    assert picked("native/other/1") == ("native", "a", 1)


@pytest.mark.parametrize(
    ("engine", "error", "message"),
    [
        ("", ValueError, "Unknown engine ''"),
        ("Native", ValueError, "the engines are native, deterministic, xla"),
        ("native/b", ValueError, r"no solver 'b': its solvers are \['a'\]"),
        ("xla/a", ValueError, "no solver 'a'"),
        ("native/a/-1", ValueError, "'-1' should be a plan's rank"),
        (True, TypeError, "got True"),
    ],
)
def test_bad_names(register, engine, error, message):
    register(Offer("a"))
    with pytest.raises(error, match=message):
        choice.parse_engine(engine)


@pytest.mark.parametrize("role", Role)
@needs_wgmma
def test_hopper_runs_dense_layers_on_wgmma(role):
    case = next(case for case in LAYERS if case.name == "many_tiles")
    assert choice.choose(case.problem(role), H100).solver == "sm90_wgmma"
