"""ONNX Runtime's GroupQueryAttention. Its lengths are data, so one program serves every step.

One kernel turns the new queries and keys, and appends the keys and values to the cache. In the
next, a work-group takes one query through its keys, and keeps a running softmax. Where those are
too few to fill a GPU, several share a query's keys, and a third kernel joins their results.
"""

from stageline.pipeline.graph.graph import label
from stageline.pipeline.kernels.builder import Builder
from stageline.pipeline.kernels.codegen.source import THREADS, constants, store
from stageline.pipeline.kernels.operators import rotary
from stageline.pipeline.kernels.operators.operator import Call, along, operator
from stageline.pipeline.kernels.steps import Argument
from stageline.pipeline.kernels.tensor import FLOAT, HALF, Tensor

_ATTRIBUTES = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size"}
_ATTRIBUTES |= {"do_rotary", "rotary_interleaved", "smooth_softmax", "qk_norm_epsilon"}
_NEUTRAL_VALUES = {"causal": 1, "k_quant_type": "NONE", "v_quant_type": "NONE"}  # or else 0
_MAX_SIZE = 1024  # of a head
_ENOUGH_GROUPS = 2048  # to fill a large GPU

# In a first prompt, rows may be shorter than its S tokens. Otherwise those are each row's last.
# A layer that shares another's cache `adds` nothing, as its past has those tokens already.
_LENGTHS = """
const i64 length = (i64)lengths(b) + 1, before = prompt ? 0 : length - S;
const i64 needed = adds ? before : length;
const int fits = length > 0 && length <= longest && before >= 0 && needed <= held;
const int past = fits ? (int)before : 0;
"""
_COPY_PAST = f"""
const int b = first / size / context / kv_heads, token = first / size % context;
{_LENGTHS}
const int kept = fits && token < needed;
const int from = kept ? (first / size / context * held + token) * size + first % size : 0;
"""
_APPEND = """
const int all = heads + adds * 2 * kv_heads, head = GROUP % all, token = GROUP / all;
const int b = token / S, s = token % S, row = {row};
{lengths}
int valid = fits;
{angles}
if (!valid && !THREAD && !head) fault[0] = fault_code;
const int own = (head - heads) % kv_heads;
const int to = ((row * kv_heads + own) * context + past + s) * size;
if (head < heads) {{
    const int from = b * q_row + s * q_token + head * q_head, start = (token * heads + head) * size;
    VECTORIZE for (int d = THREAD; d < size; d += THREADS) queries[start + d] = {query};
}} else if (valid && row >= 0 && head < heads + kv_heads) {{
    const int from = b * k_row + s * k_token + own * k_head;
    VECTORIZE for (int d = THREAD; d < size; d += THREADS) {store_key}
}} else if (valid && row >= 0) {{
    const int from = b * v_row + s * v_token + own * v_head;
    VECTORIZE for (int d = THREAD; d < size; d += THREADS) {store_value}
}}"""
_ANGLES = """
const i64 position = {position};
valid &= position >= 0 && position < known;
const int angles = valid ? (int)position * pairs : 0;
"""

_QUERY = """
const int query = GROUP / shares, head = query % heads;
const int b = query / heads / S, s = query / heads % S;
const int row = {row}, from = (max(row, 0) * kv_heads + head / (heads / kv_heads)) * context * SIZE;
{lengths}
const int seen = fits && row >= 0 ? min(past + s + 1, (int)length) : 0;
const int oldest = window < 0 ? 0 : min(max(past + s + 1 - window, 0), seen);
const int share = (seen - oldest + KEYS * shares - 1) / (KEYS * shares) * KEYS;
const int begin = oldest + GROUP % shares * share, end = min(begin + share, seen);
float largest = GROUP % shares ? -INFINITY : {sink}, total = largest == -INFINITY ? 0.0f : 1.0f;
"""
_FADE = """
const float earlier = largest;
for (int key = 0; key < count; key++) largest = scores[key] > largest ? scores[key] : largest;
const float shift = largest == -INFINITY ? 0.0f : largest, fade = exp(earlier - shift);
"""
_SERIAL = """
enum {{ PARTS = SIZE / 8 }};
float scores[KEYS];
float8 mixed[PARTS];
UNROLL for (int d = 0; d < PARTS; d++) mixed[d] = 0.0f;
for (int done = begin; done < end; done += KEYS) {{
    const int count = min((int)KEYS, end - done);
    for (int key = 0; key < count; key++) {{
        float8 sums = 0.0f;
        UNROLL for (int d = 0; d < PARTS; d++)
            sums = multiply_add8(vload8(d, queries + query * SIZE),
                {load}8(d, keys + from + (done + key) * SIZE), sums);
        const float4 halves = sums.lo + sums.hi;
        const float score = ((halves.x + halves.z) + (halves.y + halves.w)) * scale;
        scores[key] = {score};
    }}
    {fade}
    for (int key = count; key % 16; key++) scores[key] = -INFINITY;
    for (int key = 0; key < count; key += 16) {{
        const float16 power = vload16(0, scores + key) - shift;  // denormals would slow a CPU
        const int16 tiny = power < -87.0f;
        vstore16(tiny ? 0.0f : exp(tiny ? 0.0f : power), 0, scores + key);
    }}
    float sum = 0.0f;
    UNROLL for (int d = 0; d < PARTS; d++) mixed[d] *= fade;
    for (int key = 0; key < count; key++) {{
        sum += scores[key];
        UNROLL for (int d = 0; d < PARTS; d++)
            mixed[d] = multiply_add8((float8)scores[key],
                {load}8(d, values + from + (done + key) * SIZE), mixed[d]);
    }}
    total = total * fade + sum;
}}
UNROLL for (int d = 0; d < PARTS; d++)
    vstore8(mixed[d] / (total == 0 ? 1.0f : total), d, out + query * SIZE);
"""
# A thread scores one key of each stretch, and then sums some numbers of the head over all of them.
_PARALLEL = """
enum {{ PARTS = (SIZE + THREADS - 1) / THREADS }};
LOCAL float scores[KEYS], weights[KEYS];
float mixed[PARTS];
UNROLL for (int i = 0; i < PARTS; i++) mixed[i] = 0.0f;
for (int done = begin; done < end; done += KEYS) {{
    const int count = min((int)KEYS, end - done), key = min(THREAD, count - 1);
    float score = 0.0f;
    _Pragma("unroll 16") for (int d = 0; d < SIZE / 4; d++) {{
        const float4 x = vload4(d, queries + query * SIZE);
        const float4 y = {load}4(d, keys + from + (done + key) * SIZE);
        score = multiply_add(x.x, y.x, multiply_add(x.y, y.y, score));
        score = multiply_add(x.z, y.z, multiply_add(x.w, y.w, score));
    }}
    score *= scale;
    scores[THREAD] = {score};
    BARRIER;
    {fade}
    weights[THREAD] = exp(scores[THREAD] - shift);
    BARRIER;
    total *= fade;
    UNROLL for (int i = 0; i < PARTS; i++) mixed[i] *= fade;
    _Pragma("unroll 16") for (int each = 0; each < count; each++) {{
        total += weights[each];
        UNROLL for (int i = 0; i < PARTS; i++) {{
            const int at = from + (done + each) * SIZE + min(i * THREADS + THREAD, SIZE - 1);
            mixed[i] = multiply_add(weights[each], values(at), mixed[i]);
        }}
    }}
}}
UNROLL for (int i = 0; i < PARTS; i++) if (i * THREADS + THREAD < SIZE)
    out[GROUP * SIZE + i * THREADS + THREAD] = mixed[i] / (total == 0 ? 1.0f : total);
"""
_REPORT = "if (!THREAD) { tops[GROUP] = largest; totals[GROUP] = total; }"
_JOIN = """
const int start = first / size * shares;
float largest = -INFINITY, total = 0.0f, mixed = 0.0f;
for (int i = start; i < start + shares; i++) largest = tops(i) > largest ? tops(i) : largest;
for (int i = start; i < start + shares; i++) {
    const float weight = totals(i) == 0 ? 0.0f : totals(i) * exp(tops(i) - largest);
    total += weight;
    mixed = multiply_add(weight, parts(i * size + first % size), mixed);
}
"""


@operator(
    "com.microsoft.GroupQueryAttention",
    on_host=[6],
    limits={
        "with a quantized or windowed cache, or attributes besides the usual ones": lambda c: any(
            value != _NEUTRAL_VALUES.get(name, 0)
            for name, value in c.attributes.items()
            if name not in _ATTRIBUTES
        ),
        "with norms, `query_seqlens` or the scores as an output": lambda context: (
            any(context.node.inputs[12:]) or context.gives(3)
        ),
    },
)
def group_query_attention(builder: Builder, call: Call) -> list[Tensor]:
    q, k, v = _split(builder, call)
    rows, heads, count, size = q.shape
    totals, lengths = call.integers(6), builder.dense(call.tensor(5))
    if len(totals) != 1 or totals[0] < count or lengths.size != rows:
        raise ValueError(f"its lengths do not fit {rows} rows of {count} tokens")
    pasts = [call.tensor(position) for position in (3, 4) if call.has(position)]
    held = pasts[0].shape[2] if pasts and pasts[0].rank == 4 else 0
    if pasts and [x.shape for x in pasts] != [wanted := (rows, k.shape[1], held, size)] * 2:
        raise ValueError(f"its pasts are {[list(x.shape) for x in pasts]}, not two of {[*wanted]}")
    in_place = bool(pasts) and pasts[0].buffer.lasts
    context = held if in_place else max(held, totals[0])
    longest = min(context, call.tensor(10).shape[-1]) if call.has(10) else context
    if count > context:
        raise ValueError(f"{count:,} tokens do not fit its cache of {context:,}")

    shared: dict[str, Argument] = {"lengths": lengths, "prompt": int(count == totals[0])}
    shared |= {"S": count, "adds": int(k.size > 0), "kv_heads": k.shape[1], "size": size}
    shared |= {"held": held, "context": context, "longest": longest}
    if in_place:
        assert builder.cache_rows
        shared |= {"rows": builder.cache_rows, "rows_step": builder.cache_rows.strides[0]}
    else:
        shape = rows, k.shape[1], context, size
        pasts = pasts or [Tensor.empty(FLOAT, [0])] * 2
        pasts = [_lengthen(builder, past, shape, shared) for past in pasts]
    keys, values = pasts
    shared |= {"heads": heads, "keys": keys, "values": values}
    queries = _append(builder, call, (q, k, v), keys, values, shared)
    mixed = _attend(builder, call, queries, keys, totals[0], shared)
    return [mixed.reshape((rows, count, heads * size)), keys, values]


def _split(builder: Builder, call: Call) -> list[Tensor]:
    """The queries, keys and values, each [batch, heads, tokens, size], and dense in a head."""
    heads, kv_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    counts, given = (heads, kv_heads, kv_heads), [call.tensor(i) for i in range(3) if call.has(i)]
    if kv_heads < 1 or heads % kv_heads or len(given) == 2 or any(x.rank != 3 for x in given):
        raise ValueError(f"{[list(x.shape) for x in given]} are not {counts} heads of tokens")
    given = [x if x.strides[2] == 1 else builder.dense(x) for x in given]
    if given[1:]:
        q, k, v = (rotary.split_heads(builder, *each) for each in zip(given, counts, strict=True))
    else:
        packed = rotary.split_heads(builder, given[0], sum(counts))
        starts = 0, heads, heads + kv_heads
        q, k, v = (packed.select(1, range(a, a + n)) for a, n in zip(starts, counts, strict=True))
    rows, _, count, size = q.shape
    if k.shape != v.shape or k.shape not in [(rows, kv_heads, n, size) for n in (count, 0)]:
        raise ValueError(f"its keys and values are not {[rows, count, kv_heads * size]}")
    if size % 8 or not 0 < size <= _MAX_SIZE:
        raise ValueError(f"its heads have {size} numbers, not a multiple of 8 up to {_MAX_SIZE}")
    return [q, k, v]


def _lengthen(
    builder: Builder, past: Tensor, shape: tuple[int, ...], shared: dict[str, Argument]
) -> Tensor:
    """A present that is each row's own past, and then zeros."""
    out = Tensor.empty(FLOAT, shape)
    if not past.size:
        return builder.map("x", out, x=0.0)
    value = "kept ? x(from + at) : 0.0f"
    return builder.produce(out, shape[3], _COPY_PAST, value, x=builder.dense(past), **shared)


def _append(
    builder: Builder,
    call: Call,
    new: tuple[Tensor, Tensor, Tensor],
    keys: Tensor,
    values: Tensor,
    shared: dict[str, Argument],
) -> Tensor:
    """Returns the queries, as [batch, tokens, heads, size]."""
    rows, heads, count, size = new[0].shape
    queries = Tensor.empty(FLOAT, (rows, count, heads, size))
    arguments = shared | {"queries": queries}
    for name, x in zip("qkv", new, strict=True):
        steps = zip(["row", "head", "token"], x.strides, strict=False)
        arguments |= {name: x, **{f"{name}_{axis}": step for axis, step in steps}}
    query, key, angles = "q(from + d)", "k(from + d)", ""
    problem = f"a length does not fit its cache of {keys.shape[2]:,} tokens"
    if call.attribute("do_rotary"):
        if not (call.has(7) and call.has(8)):
            raise ValueError("it has `do_rotary`, and no tables")
        arguments |= rotary.tables(builder, call.tensor(7), call.tensor(8), size)
        query, key = (rotary.turned(x, "d", call.attribute("rotary_interleaved")) for x in "qk")
        problem += f", or a position its table of {arguments['known']:,}"
        angles = _ANGLES.format(position=rotary.GIVEN_POSITION if call.has(9) else "past + s")
        if call.has(9):
            ids = call.tensor(9)
            if ids.rank == 2 and ids.shape[1] > count:  # it takes the first ones of them all
                ids = builder.reshape(ids, [ids.size]).select(0, range(ids.shape[0] * count))
                ids = ids.reshape((ids.size // count, count))
            arguments |= rotary.positions(builder, ids, rows, count)
            arguments["counted"] = arguments["counted"] or shared["prompt"]
    text = _APPEND.format(
        row=_row(shared),
        lengths=_LENGTHS,
        angles=angles,
        query=query,
        store_key=store(keys.dtype, "keys", "to + d", key),
        store_value=store(values.dtype, "values", "to + d", "v(from + d)"),
    )
    arguments |= builder.fault_code(f"{label(call.node)}: {problem}")
    groups = rows * count * (heads + 2 * keys.shape[1] * bool(new[1].size))
    builder.call([queries, keys, values], text, groups, **arguments)
    return queries


def _attend(
    builder: Builder,
    call: Call,
    queries: Tensor,
    keys: Tensor,
    total: int,
    shared: dict[str, Argument],
) -> Tensor:
    rows, count, heads, size = queries.shape
    groups = rows * count * heads
    shares = 1 if builder.serial else min(-(-total // THREADS), _ENOUGH_GROUPS // max(groups, 1))
    shares = max(shares, 1)
    parts = Tensor.empty(FLOAT, (groups, shares, size))
    arguments: dict[str, Argument] = {**shared, "queries": queries, "out": parts, "shares": shares}
    arguments["scale"] = float(call.attribute("scale") or size**-0.5)
    arguments["window"] = min(call.attribute("local_window_size", -1), keys.shape[2])
    score, sink = "score", "0.0f" if call.attribute("smooth_softmax") == 1 else "-INFINITY"
    if (cap := call.attribute("softcap", 0.0)) > 0:
        score, arguments["cap"] = "cap * tanh(score / cap)", cap
    if call.has(10):
        bias = call.tensor(10).broadcast((rows, heads, count, *call.tensor(10).shape[-1:]))
        arguments |= {"bias": bias, **{f"bias{i}": step for i, step in enumerate(bias.strides)}}
        score += " + bias(b * bias0 + head * bias1 + s * bias2 + (done + key) * bias3)"
    if call.has(11):
        sink, arguments["sinks"] = "sinks(head)", builder.dense(along(0, 1, call.tensor(11), heads))
    load = "vload_half" if keys.dtype == HALF else "vload"
    text = constants(SIZE=size, KEYS=THREADS)
    text += _QUERY.format(row=_row(shared), lengths=_LENGTHS, sink=sink)
    text += (_SERIAL if builder.serial else _PARALLEL).format(load=load, score=score, fade=_FADE)
    if shares == 1:
        builder.call([parts], text, groups, **arguments)
        return parts
    sums = {name: Tensor.empty(FLOAT, (groups, shares)) for name in ("tops", "totals")}
    builder.call([parts, *sums.values()], text + _REPORT, groups * shares, **arguments, **sums)
    out, value = Tensor.empty(FLOAT, queries.shape), "mixed / (total == 0 ? 1.0f : total)"
    return builder.produce(out, 1, _JOIN, value, parts=parts, shares=shares, size=size, **sums)


def _row(shared: dict[str, Argument]) -> str:
    return "rows(b * rows_step)" if "rows" in shared else "b"
