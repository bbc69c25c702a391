"""Keeps quantized operators whole.

DequantizeLinear, an operator and QuantizeLinear run as one integer kernel, but only if they are
in the same stage. Cut apart they are slower, and round differently.
"""

from stageline.pipeline.graph.ir import ir


def dequantize_at_each_reader(graph: ir.Graph) -> None:
    """Give each reader a DequantizeLinear of its own, just before it.

    Then only the integers live long, and a cut can fall wherever they alone cross.
    """
    position = {node: i for i, node in enumerate(graph)}
    for node in [node for node in graph if node.op_type == "DequantizeLinear"]:
        source, value = node.inputs[0], node.outputs[0]
        if source is None or source.is_initializer():
            continue
        readers = sorted(value.consumers(), key=lambda reader: position.get(reader, -1))
        if not readers or readers[0] not in position:  # one is in a branch's body
            continue
        graph.remove(node)
        graph.insert_before(readers[0], node)
        for i, reader in enumerate(readers[1:], 1):
            own = ir.Value(name=f"{value.name}@{i}")
            copy = ir.Node(node.domain, node.op_type, node.inputs, node.attributes, outputs=[own])
            graph.insert_before(reader, copy)
            for index, given in enumerate(reader.inputs):
                if given is value:
                    reader.replace_input_with(index, own)


def is_inside_a_group(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is not None and producer.op_type == "DequantizeLinear":
        return True
    readers = value.consumers()
    if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip"):  # folded into the rounding
        readers = readers[0].outputs[0].consumers()
    return len(readers) == 1 and readers[0].op_type == "QuantizeLinear"
