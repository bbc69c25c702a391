"""Attention in one kernel: a product, its maps, a softmax, and a product with its maps.

The scores never reach memory. A work-group takes 16 queries, one in each lane of a vector, and
goes through the keys a block at a time. It keeps each query's largest score so far, and scales
down what it has summed whenever that grows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stageline.pipeline.kernels.builder import COPY
from stageline.pipeline.kernels.codegen.body import Body
from stageline.pipeline.kernels.codegen.source import THREADS, constants, launch
from stageline.pipeline.kernels.fusion import MAX_ARGUMENTS, Group
from stageline.pipeline.kernels.operators.elementwise import FORMULAS
from stageline.pipeline.kernels.operators.normalization import SOFTMAX
from stageline.pipeline.kernels.program import Launch, Target
from stageline.pipeline.kernels.steps import Argument, Product
from stageline.pipeline.kernels.tensor import Buffer, Tensor

_GUARD = FORMULAS["IsNaN"], FORMULAS["Where"]
_QUERIES = 16
_MAX_WIDTH = 128  # a head this wide still fits in an Adreno's 32 KiB of local memory


class Attention(NamedTuple):
    """Three groups that together compute attention."""

    scores: Group
    softmax: Group
    mixing: Group

    @property
    def products(self) -> tuple[Product, Product]:
        assert isinstance(self.scores.head, Product) and isinstance(self.mixing.head, Product)
        return self.scores.head, self.mixing.head

    @property
    def reads(self) -> list[Tensor]:
        return [*self.scores.reads, *self.mixing.reads[1:]]


def find(groups: Sequence[Group], outputs: Sequence[Tensor]) -> Iterator[Attention]:
    """The attentions among the groups that one kernel can compute."""
    readers: defaultdict[Buffer, list[Group | None]] = defaultdict(list)
    for group in groups:
        for x in dict.fromkeys(group.reads):
            readers[x.buffer].append(group)
    for x in outputs:
        readers[x.buffer].append(None)

    def only_reader(group: Group) -> Group | None:
        """The reader of the group's only result, if that fills a buffer in its domain's order."""
        value = group.values[-1]
        whole = value == Tensor.whole(value.buffer, [value.buffer.count])
        found = readers[value.buffer]
        return found[0] if whole and group.stored == [value] and len(found) == 1 else None

    taken = set()
    for scores in filter(_is_matrix_product, groups):
        softmax = only_reader(scores)
        mixing = softmax and _is_softmax(softmax, scores) and only_reader(softmax)
        if not softmax or not mixing or not _is_matrix_product(mixing) or scores in taken:
            continue
        if _fits(attention := Attention(scores, softmax, mixing)):
            taken.add(mixing)
            yield attention


def _is_matrix_product(group: Group) -> bool:
    return isinstance(group.head, Product) and not group.head.window


def _is_softmax(group: Group, scores: Group) -> bool:
    """The softmax may be followed by a guard, and with half precision by a copy into float16."""
    formulas = [step.formula.body for step in group.maps]
    rest = formulas[len(SOFTMAX) + 2 * _is_guarded(group) :]
    return (
        tuple(formulas[: len(SOFTMAX)]) == SOFTMAX
        and (not rest or (rest == [COPY.body] and group.maps[-1].operands == (group.values[-2],)))
        and group.values[-1].dtype.kind == "f"
        and not group.head
        and set(group.reads) == set(scores.stored)
    )


def _is_guarded(softmax: Group) -> bool:
    """Whether its NaNs are replaced by 0, as PyTorch does for a query that may see no key."""
    match softmax.maps[len(SOFTMAX) - 1 :]:
        case [shares, test, pick, *_]:
            formulas = test.formula.body, pick.formula.body
            operands: tuple[object, ...] = *test.operands, *pick.operands
            return formulas == _GUARD and operands == (shares.out, test.out, 0, shares.out)
    return False


def _fits(attention: Attention) -> bool:
    first, second = attention.products
    return (
        second.a.shape == first.out.shape
        and second.a.merged() == attention.softmax.stored[0]
        and second.b.buffer is not second.a.buffer
        and first.out.is_dense
        and attention.softmax.length == first.out.shape[3]
        and max(first.a.shape[3], second.b.shape[3]) <= _MAX_WIDTH
        and attention.scores.arguments + attention.mixing.arguments <= MAX_ARGUMENTS
    )


def fused(attention: Attention, target: Target) -> Launch:
    first, second = attention.products
    scores = Body(attention.scores, [], "s")
    mixing = Body(attention.mixing, attention.mixing.stored)
    score = attention.scores.values[-1]
    outers, inners, queries, keys = first.out.shape
    arguments: dict[str, Argument] = {"inners": inners, "M": queries, "N": keys}
    arguments["guarded"] = int(_is_guarded(attention.softmax))
    arguments |= {"depth": first.a.shape[3], "width": second.b.shape[3]}
    for name, x in ("q", first.a), ("k", first.b), ("v", second.b):
        arguments |= {name: x} | {f"{name}_step{axis}": s for axis, s in enumerate(x.strides)}
    arguments |= {f"out_step{axis}": step for axis, step in enumerate(second.out.strides[:3])}

    # A CPU's one thread needs several sums at once to keep its vector unit busy.
    sizes = constants(QUERIES=_QUERIES, KEYS=64, WIDTH=_MAX_WIDTH, SUMS=4 if target.serial else 1)
    text = f"""{sizes}
enum {{ PITCH = THREADS == 1 ? QUERIES : QUERIES + 4 }};  // padded against bank conflicts
LOCAL float asked[WIDTH][QUERIES], weights[KEYS][PITCH], mixed[WIDTH][PITCH];
LOCAL float largest[QUERIES], shift[QUERIES], fade[QUERIES], total[QUERIES];
const int down = (M + QUERIES - 1) / QUERIES, batch = GROUP / down, top = GROUP % down * QUERIES;
const int outer = batch / inners, inner = batch % inners, rows = min((int)QUERIES, M - top);
const int q_batch = outer * q_step0 + inner * q_step1, k_batch = outer * k_step0 + inner * k_step1;
const int v_batch = outer * v_step0 + inner * v_step1;

for (int i = 0; i < QUERIES; i++)
    for (int d = THREAD; d < depth; d += THREADS)
        asked[d][i] = q(q_batch + min(top + i, M - 1) * q_step2 + d * q_step3);
for (int d = THREAD; d < (width + SUMS - 1) / SUMS * SUMS; d += THREADS)
    vstore16(spread(0.0f), 0, mixed[d]);
for (int i = THREAD; i < QUERIES; i += THREADS) {{ largest[i] = -INFINITY; total[i] = 0.0f; }}

for (int done = 0; done < N; done += KEYS) {{
    const int count = min((int)KEYS, N - done);
    BARRIER;
    for (int key = THREAD * SUMS; key < count; key += THREADS * SUMS) {{
        float16 sums[SUMS];
        UNROLL for (int j = 0; j < SUMS; j++) sums[j] = spread(0.0f);
        for (int d = 0; d < depth; d++)
            UNROLL for (int j = 0; j < SUMS; j++) {{
                const int at = k_batch + d * k_step2 + min(done + key + j, N - 1) * k_step3;
                sums[j] = multiply_add16(vload16(0, asked[d]), spread(k(at)), sums[j]);
            }}
        UNROLL for (int j = 0; j < SUMS; j++) vstore16(sums[j], 0, weights[key + j]);
    }}
    for (int i = 0; i < rows; i++) {{  // each thread takes the keys that it has just scored
        const int first = (batch * M + top + i) * N + done;
        {scores.locate}
        for (int at = THREAD; at < count; at += THREADS) {{
            const float value = weights[at][i];
            {scores.compute([score])}
            weights[at][i] = {scores.name(score)};
        }}
    }}
    BARRIER;

    for (int i = THREAD; i < QUERIES; i += THREADS) fade[i] = largest[i];
    for (int key = 0; key < count; key++)
        VECTORIZE for (int i = THREAD; i < QUERIES; i += THREADS)
            largest[i] = weights[key][i] > largest[i] ? weights[key][i] : largest[i];
    for (int i = THREAD; i < QUERIES; i += THREADS) {{
        shift[i] = largest[i] == -INFINITY ? 0.0f : largest[i];  // all keys so far are masked
        fade[i] = exp(fade[i] - shift[i]);
        total[i] *= fade[i];
    }}
    BARRIER;
    for (int key = THREAD; key < count; key += THREADS)
        VECTORIZE for (int i = 0; i < QUERIES; i++) {{
            const float power = weights[key][i] - shift[i];
            weights[key][i] = power < -87.0f ? 0.0f : exp(power);  // denormals would slow a CPU
        }}
    BARRIER;

    for (int key = 0; key < count; key++)
        VECTORIZE for (int i = THREAD; i < QUERIES; i += THREADS) total[i] += weights[key][i];
    for (int d = THREAD * SUMS; d < width; d += THREADS * SUMS) {{
        float16 sums[SUMS];
        UNROLL for (int j = 0; j < SUMS; j++) sums[j] = vload16(0, mixed[d + j]) * vload16(0, fade);
        for (int key = 0; key < count; key++)
            UNROLL for (int j = 0; j < SUMS; j++) {{
                const int at = v_batch + (done + key) * v_step2 + min(d + j, width - 1) * v_step3;
                sums[j] = multiply_add16(vload16(0, weights[key]), spread(v(at)), sums[j]);
            }}
        UNROLL for (int j = 0; j < SUMS; j++) vstore16(sums[j], 0, mixed[d + j]);
    }}
}}
BARRIER;

for (int i = 0; i < rows; i++) {{
    const int first = outer * out_step0 + inner * out_step1 + (top + i) * out_step2;
    {mixing.locate}
    for (int at = THREAD; at < width; at += THREADS) {{
        const float value = guarded && !(total[i] > 0) ? 0.0f : mixed[at][i] / total[i];
        {mixing.finish()}
    }}
}}"""
    return launch(
        [step.node for group in attention for step in group.steps],
        text,
        outers * inners * -(-queries // _QUERIES),
        1 if target.serial else THREADS,
        arguments | scores.arguments | mixing.arguments,
        scores.functions | mixing.functions,
    )
