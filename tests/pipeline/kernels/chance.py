"""Random cases: windows and resizes with any attributes, and graphs that give fusion choices."""

import json

import numpy as np

from tests.pipeline.kernels.cases import case, weight


def _node(op, inputs, **attributes):
    settings = ", ".join(f"{name}={json.dumps(value)}" for name, value in attributes.items())
    return f"{op}<{settings}>({inputs})"


def window(random):
    def some(low, high, count=None):
        return random.integers(low, high + 1, count or rank).tolist()

    op = random.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
    rank, groups, channels, filters = some(1, 3, 4)
    taps = some(1, 3)
    attributes = {"strides": some(1, 3), "dilations": some(1, 2)}
    if random.random() < 0.7:
        attributes["pads"] = [int(random.integers(size)) for size in taps * 2]
    else:
        attributes |= {"auto_pad": random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    x = (*some(1, 2, 1), groups * channels, *some(5, 8))
    if "Pool" in op:
        attributes |= {"kernel_shape": taps, "ceil_mode": int(random.integers(2))}
        attributes |= {"count_include_pad": int(random.integers(2))} if op != "MaxPool" else {}
        return case(_node(op, "x", **attributes), 19, x=x)
    shape = (groups * filters, channels) if op == "Conv" else (groups * channels, filters)
    return case(_node(op, "x, w", group=groups, **attributes), 19, x=x, w=weight(*shape, *taps))


def resize(random):
    mode = random.choice(["nearest", "linear", "cubic"])
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": random.choice([*transforms, "half_pixel_symmetric"]),
        "nearest_mode": random.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "antialias": int(mode != "nearest" and random.random() < 0.3),
        "exclude_outside": int(mode == "cubic" and random.random() < 0.3),
    }
    x = (1, 2, *random.integers(4, 15, 2).tolist())
    if random.random() < 0.5:
        sizes = [1, 2, *random.integers(1, 25, 2).tolist()]
        return case(_node("Resize", 'x, "", "", s', **attributes), 19, x=x, s=sizes)
    scales = [1, 1, *random.choice([0.3, 0.5, 0.75, 1, 1.1, 1.5, 2, 3], 2)]
    return case(_node("Resize", 'x, "", s', **attributes), 19, x=x, s=scales)


def graph(random):
    """Each node reads recent tensors, by any view and with any broadcasting that fits."""
    shapes = {"x": tuple(random.choice([1, 2, 3, 4, 6], 3).tolist())}
    values, lines = dict(shapes), []

    def constant(value):
        values[name := f"c{len(values)}"] = value
        return name

    for i in range(14):
        a = random.choice(list(shapes)[-3:])
        shape, axis = shapes[a], int(random.integers(3))
        replaced = lambda size: (*shape[:axis], size, *shape[axis + 1 :])  # noqa: B023, E731
        fitting = [
            n for n, s in shapes.items() if all(p in (q, 1) for p, q in zip(s, shape, strict=True))
        ]
        order, width = random.permutation(3).tolist(), int(random.choice([1, 3, 4]))
        turned = tuple(shape[each] for each in order)
        options = [
            (f"Tanh({a})", shape),
            *[(f"{op}({a}, {random.choice(fitting)})", shape) for op in ("Add", "Mul", "Sub")],
            (f"Transpose<perm={order}>({a})", turned),
            (f"Reshape({a}, {constant(list(turned))})", turned),
            (f"ReduceMean<axes=[{axis}]>({a})", replaced(1)),
            (f"ReduceMax<axes=[{axis}]>({a})", replaced(1)),
            (f"Softmax<axis={axis}>({a})", shape),
            (f"Concat<axis={axis}>({a}, {a})", replaced(2 * shape[axis])),
            (
                f"Slice({a}, {', '.join(constant([n]) for n in (-1, -99, axis, -2))})",
                replaced(-(-shape[axis] // 2)),
            ),
            (f"MatMul({a}, {constant(weight(shape[2], width))})", (*shape[:2], width)),
            (
                f"Conv<pads=[1,0]>({a}, {constant(weight(width, shape[1], 2))})",
                (shape[0], width, shape[2]),
            ),
        ]
        text, shape = options[random.integers(len(options))]
        name = f"y{i}" if i == 13 or random.random() < 0.2 else f"t{i}"
        shapes[name] = shape
        lines.append(f"{name} = {text}")
    body = " ".join(lines)
    return case(body, **{n: v for n, v in values.items() if f"{n})" in body or f"{n}," in body})


def draw(kind, count, seed=0):
    """Of those that ONNX Runtime can run."""
    random, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        each = kind(random)
        try:
            cases.append(each._replace(expected=each.answers()))
        except Exception:
            continue
    return cases
