"""Operators that users define."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import yaml

from stageline.pipeline import ConfigError
from stageline.pipeline.stages.ops import list_operators
from tests.support.backends import GPU_KINDS, Loaded
from tests.support.models import assert_same, floats
from tests.support.serving import stageline

SWISH = Path(__file__).parents[3] / "examples/swish.py"
TWICE = """g (float[N,4] x) => (y) {
    a = MatMul(x, w)  b = com.example.Swish<beta=2.0>(a)  c = Neg(b)  y = com.example.Swish(c) }"""


def twice(x):
    a = x @ floats(4, 4)
    c = -a / (1 + np.exp(-2 * a))
    return c / (1 + np.exp(-c))


@pytest.fixture
def define(tmp_path):
    def write(text):
        head = "import numpy as np\nfrom stageline.pipeline import elementwise\n"
        (tmp_path / "ops.py").write_text(head + text)
        return list_operators([str(tmp_path / "ops.py")])

    return write


@pytest.mark.parametrize("kind", ["cpu", *GPU_KINDS])
def test_one_definition_serves_every_device_inside_the_capture(kind, model):
    path = model(TWICE, w=floats(4, 4))
    with closing(Loaded(kind, path, list_operators([str(SWISH)]))) as stage:
        for seed in 1, 2:
            assert_same(stage({"x": floats(3, 4, seed=seed)}), [twice(floats(3, 4, seed=seed))])
    assert (stage.modes, stage.stage.on_cpu) == (["capture", "replay"], [])


@pytest.mark.parametrize("kind", ["cpu", *GPU_KINDS])
def test_inputs_broadcast_and_may_be_weights_or_of_any_type(kind, model, define):
    ops = define(
        """
@elementwise("com.example.Near", "const float gap = fabs(x - y); return gap < steps;", returns=bool)
def near(x, y, *, steps):
    x -= y.flat[0] * 0  # changes nothing that others read
    return abs(x - y) < steps
"""
    )
    path = model(
        """g (float[3,4] x, double[2] d) => (a, b, c) { a = com.example.Near<steps=1>(x, w)
        b = com.example.Near<steps=1>(w, w)  c = com.example.Near<steps=2>(d, d) }""",
        w=floats(4, seed=1),
    )
    with closing(Loaded(kind, path, ops)) as stage:
        found = stage({"x": floats(3, 4), "d": np.ones(2)})
    near = abs(floats(3, 4) - floats(4, seed=1)) < 1
    assert_same(found, [near, np.ones(4, bool), np.ones(2, bool)])
    assert len(stage.stage.on_cpu) == (kind != "cpu")  # float64


@pytest.mark.parametrize("kind", GPU_KINDS)
@pytest.mark.parametrize(("prefix", "name"), [("[mine]", "'mine'"), ("", "'y'")])
def test_a_failed_build_names_the_device_the_node_and_the_compilers_words(
    kind, prefix, name, model, define
):
    ops = define('broken = elementwise("com.example.Broken", "x + misspelt")(lambda x: x)')
    node = f"{prefix} y = com.example.Broken(x)"
    path = model(f"g (float[2,2] x) => (y, a) {{ a = Softmax(x) {node} }}")
    with closing(Loaded(kind, path, ops)) as stage, pytest.raises(ConfigError) as failure:
        stage({"x": floats(2, 2)})
    for words in name, stage.stage.device_name, "misspelt":
        assert words in str(failure.value)


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("y = com.example.Swish(x, x)", r"takes 1 input\(s\), not 2"),
        ("y = com.example.Swish<bta=1.0>(x)", "no keyword-only parameter for the attribute 'bta'"),
        ('y = com.example.Swish<beta="one">(x)', "needs a number for the attribute 'beta'"),
        ("y, z = com.example.Swish(x)", "needs inputs and one output"),
        ("y = com.example.Swsh(x)", "Swsh.*define it in a file under `ops`"),
        (
            "c = IsNaN(x) y = If(c) <then_branch = t () => (p) { p = com.example.Swish(x) },"
            " else_branch = e () => (q) { q = Abs(x) }>",
            "cannot stand inside the If node",
        ),
    ],
)
def test_a_node_that_does_not_fit_is_refused(node, problem, model):
    with pytest.raises(ConfigError, match=problem):
        Loaded("cpu", model(f"g (float[1] x) => (y) {{ {node} }}"), list_operators([str(SWISH)]))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "defines no operator"),
        ('f = elementwise("a.F", "x")(lambda *x: x)', r"a name for each parameter \(ops.py:3\)"),
        (
            'f = elementwise("a.F", "x")(lambda x: x)\ng = elementwise("a.F", "-x")(lambda x: -x)',
            "twice",
        ),
    ],
)
def test_a_file_that_defines_nothing_usable_is_refused(text, problem, define):
    with pytest.raises((ConfigError, RuntimeError), match=problem):
        define(text)


@pytest.mark.opencl
def test_a_model_with_them_is_cut_and_verify_compares_the_two_versions(model, tmp_path):
    (tmp_path / "ops.py").write_text(SWISH.read_text().replace("(1.0f +", "(1.5f +"))
    config = {"model": str(model(TWICE, w=floats(4, 4))), "ops": "ops.py"}
    config["stages"] = [{"until": "c"}, {"device": "opencl"}]
    (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump(config))
    done = stageline("verify", tmp_path / "pipeline.yaml", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["first_wrong"]["tensor"]) == (1, "y")
    assert report["tensors"][0]["agrees"]
