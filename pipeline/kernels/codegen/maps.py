"""The kernels of groups that have no product."""

from stageline.pipeline.kernels.codegen.body import Body
from stageline.pipeline.kernels.codegen.source import C_TYPES, THREADS, constants, launch
from stageline.pipeline.kernels.fusion import Group
from stageline.pipeline.kernels.program import Launch, Target
from stageline.pipeline.kernels.steps import Producer, Reduce

_SPAN = 512  # the most neighbours that a CPU's thread takes. A GPU's takes one.

_SERIAL = """
const int spans = (run + SPAN - 1) / SPAN, skipped = GROUP % spans * SPAN;
const int first = GROUP / spans * run + skipped, count = min((int)SPAN, run - skipped);
"""
_PARALLEL = """
const int first = GROUP * THREADS + THREAD, count = 1;
if (first >= elements) return;
"""
_ALONG_THE_ROW = "VECTORIZE for (int at = THREAD; at < length; at += THREADS)"


def elements(group: Group, target: Target) -> Launch:
    """Maps, after a producer if there is one."""
    body, head = Body(group, group.stored), group.head
    arguments = body.arguments | {"elements": group.size, "run": group.run}
    prepare = value = ""
    if isinstance(head, Producer):
        arguments |= head.arguments
        prepare, value = head.prepare, f"const {C_TYPES[head.out.dtype]} value = {head.value};"
    text = f"""
{constants(SPAN=_SPAN if target.serial else 1)}
{_SERIAL if target.serial else _PARALLEL}
{prepare}
{body.locate}
VECTORIZE for (int at = 0; at < count; at++) {{
{value}
{body.finish()}
}}"""
    if target.serial:
        groups, threads = group.size // group.run * -(-group.run // _SPAN), 1
    else:
        groups, threads = -(-group.size // THREADS), THREADS
    return launch(body.nodes, text, groups, threads, arguments, body.functions)


def rows(group: Group, target: Target) -> Launch:
    """A work-group for each row. It goes along the row for each reduction, and once to store."""
    body = Body(group, group.stored)
    lines = ["const int first = GROUP * length;", body.locate]
    for step in group.maps:
        if isinstance(step, Reduce):
            total, c_type = body.name(step.out), C_TYPES[step.out.dtype]
            fold, start, element = body.reduction(step)
            lines.append(f"""
{c_type} {total} = {start};
{_ALONG_THE_ROW} {{
{body.compute(step.operands)}
{total} = {fold}({total}, {element});
}}
LOCAL {c_type} {total}_parts[THREADS];
{total}_parts[THREAD] = {total};
for (int gap = THREADS / 2; gap; gap /= 2) {{
    BARRIER;
    if (THREAD < gap)
        {total}_parts[THREAD] = {fold}({total}_parts[THREAD], {total}_parts[THREAD + gap]);
}}
BARRIER;
{total} = {total}_parts[0];""")
    if each := [value for value in group.stored if value.strides[-1]]:
        lines.append(f"{_ALONG_THE_ROW} {{\n{body.finish(each)}\n}}")
    if once := [value for value in group.stored if not value.strides[-1]]:
        lines.append(f"if (THREAD == 0) {{\nconst int at = 0;\n{body.finish(once)}\n}}")
    return launch(
        body.nodes,
        "\n".join(lines),
        group.size // group.length,
        1 if target.serial else THREADS,
        body.arguments | {"length": group.length},
        body.functions,
    )
