import numpy as np
import pytest

from stageline.pipeline.graph.graph import all_reads, name_of
from stageline.pipeline.graph.model import load_model
from stageline.pipeline.partition.branches import fork


@pytest.fixture
def divisions(model):
    """Each as its parts, by the tensors that they write. A `Sin` takes a second."""

    def find(body, outputs="y"):
        loaded = load_model(str(model(f"g (float[4] x) => ({outputs}) {{ {body} }}")))
        seconds = {node: float(node.op_type == "Sin") for node in loaded.graph.nodes}
        found = list(fork(loaded.graph.nodes, seconds, loaded.specs))
        for parts in found:
            assert sorted(id(node) for part in parts for node in part) == sorted(map(id, seconds))
            for i, part in enumerate(parts):
                later = {node for each in parts[i + 1 :] for node in each}
                assert later.isdisjoint(value.producer() for value in all_reads(part))
        return [["".join(name_of(n.outputs[0]) for n in part) for part in own] for own in found]

    return find


def test_towers_are_parted_from_their_stem_and_their_head(divisions):
    body = "s = Sin(x) a = Sin(s) c = Sin(s) b = Sin(a) d = Sin(c) j = Add(b, d) y = Sin(j)"
    assert divisions(body) == [["s", "ab", "cd", "jy"]]


def test_towers_that_end_in_outputs_need_no_stage_to_join_them(divisions):
    assert divisions("a = Sin(x) b = Sin(x)", "a, b") == [["a", "b"]]


def test_many_branches_are_shared_out_evenly_and_then_parted_further(divisions):
    body = "a = Sin(x) b = Sin(a) c = Sin(x) d = Sin(x) y = Sum(b, c, d)"
    assert divisions(body) == [["ab", "cd", "y"], ["ab", "c", "d", "y"]]


def test_a_shortcut_or_a_light_branch_is_no_fork(divisions):
    assert not divisions("a = Sin(x) b = Sin(a) c = Add(a, b) n = Neg(x) y = Mul(c, n)")


def test_a_branch_ends_before_what_cannot_cross_a_cut(divisions):
    body = "a = Sin(x) q = SequenceConstruct(a) b = Sin(x) r = SequenceInsert(q, b)"
    assert divisions(f"{body} y = ConcatFromSequence<axis=0>(r)") == [["a", "b", "qry"]]


@pytest.mark.parametrize("seed", range(10))
def test_the_parts_of_any_graph_run_in_order(divisions, seed):
    random, names, body = np.random.default_rng(seed), ["x"], "a = Sin(x) b = Sin(x) "
    for i in range(20):
        first, second = random.choice(names, 2)
        body += f"t{i} = Add({first}, {second}) " if i % 3 == 2 else f"t{i} = Sin({first}) "
        names.append(f"t{i}")
    assert divisions(f"{body} y = Sum(a, b, {', '.join(names[-5:])})")
