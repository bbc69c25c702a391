"""Cuts a model at each place in turn, and runs the parts in the test's own process."""

from itertools import pairwise

from stageline.pipeline.graph.model import load_model
from stageline.pipeline.graph.split import cut_out, save_part
from stageline.pipeline.partition.places import Places
from tests.support.models import reference


def at_every_cut(path, request, run=reference):
    """The outputs with each single cut, and then with all of them at once."""
    model = load_model(str(path)).widened()
    graph = model.graph
    first, *inner, last = places = Places.find(graph, graph.nodes, model.specs).at
    assert inner
    for bounds in [*([first, place, last] for place in inner), places]:
        values = dict(request)
        for start, end in pairwise(bounds):
            nodes = graph.nodes[start:end]
            part = save_part(graph, cut_out(graph, nodes, model.specs), path.with_name("part"))
            outputs = run(part.path, {name: values[name] for name in part.inputs})
            values |= zip(part.outputs, outputs, strict=True)
        yield [values[name] for _, name in model.outputs]
