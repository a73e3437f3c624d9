"""The kernels that attention.py launches. Scores are in units of log 2."""

# mypy: ignore-errors
import triton
import triton.language as tl
from triton.language import constexpr

LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def _document(cu_q, cu_k):
    """Where its queries and keys start, how many queries it has, and how many keys come before them."""
    q_start, k_start = tl.load(cu_q + tl.program_id(1)), tl.load(cu_k + tl.program_id(1))
    queries = tl.load(cu_q + tl.program_id(1) + 1) - q_start
    prefix = tl.load(cu_k + tl.program_id(1) + 1) - k_start - queries
    return q_start.to(tl.int64), k_start.to(tl.int64), queries, prefix


@triton.jit
def _tile(x, start, rows, count, GROUP: constexpr, HEADS: constexpr, SIZE: constexpr, WIDTH: constexpr):
    """Pointers to some rows of x [tokens, HEADS x GROUP, SIZE], and which of them exist."""
    x += (start * HEADS + tl.program_id(2)) * GROUP * SIZE
    places, columns = rows // GROUP * HEADS * GROUP + rows % GROUP, tl.arange(0, WIDTH)[None, :]
    inside = (rows < count)[:, None] if SIZE == WIDTH else (rows < count)[:, None] & (columns < SIZE)
    return x + places.to(tl.int64)[:, None] * SIZE + columns, inside


@triton.jit
def _load(x, start, rows, count, GROUP: constexpr, HEADS: constexpr, SIZE: constexpr, WIDTH: constexpr):
    pointers, inside = _tile(x, start, rows, count, GROUP, HEADS, SIZE, WIDTH)
    return tl.load(pointers, inside, 0)


@triton.jit
def _scores(a, b, distance, scale, CAP: constexpr, WINDOW: constexpr, MASKED: constexpr):
    """Those of a b^T, and the cap's derivative. `distance` is from each key to its query."""
    scores, slope = tl.dot(a, tl.trans(b)) * (scale * LOG2_E), 1.0
    if CAP is not None:
        tanh = 2 * tl.sigmoid(scores * (2 / (CAP * LOG2_E))) - 1
        scores, slope = tanh * (CAP * LOG2_E), 1 - tanh * tanh
    if WINDOW is not None:
        scores = tl.where((distance >= 0) & (distance < WINDOW), scores, -float("inf"))
    elif MASKED:
        scores = tl.where(distance >= 0, scores, -float("inf"))
    return scores, slope


@triton.jit(do_not_specialize=["tokens"])
def by_queries(qs, ks, vs, outs, logsumexps, sinks, grads, deltas, q_grads, cu_q, cu_k, tokens, scale,
               CAP: constexpr, WINDOW: constexpr, GROUP: constexpr, HEADS: constexpr, SIZE: constexpr,
               WIDTH: constexpr, ROWS: constexpr, KEYS: constexpr):  # fmt: skip
    """The output of some rows. Given its gradient, that of their queries instead."""
    q_start, k_start, queries, prefix = _document(cu_q, cu_k)
    first, count = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, queries * GROUP  # the longest first
    if first >= count:
        return
    rows, position = first + tl.arange(0, ROWS), prefix + first // GROUP
    stats, inside = (tl.program_id(2) * tokens + q_start) * GROUP + rows, rows < count
    q, total = _load(qs, q_start, rows, count, GROUP, HEADS, SIZE, WIDTH), tl.zeros((ROWS, WIDTH), tl.float32)
    if grads is not None:
        grad = _load(grads, q_start, rows, count, GROUP, HEADS, SIZE, WIDTH)
        out = _load(outs, q_start, rows, count, GROUP, HEADS, SIZE, WIDTH)
        top, delta = tl.load(logsumexps + stats, inside, 0), tl.sum(grad.to(tl.float32) * out, 1)
        tl.store(deltas + stats, delta, inside)
    elif sinks is not None:
        top = tl.load(sinks + tl.program_id(2) * GROUP + rows % GROUP).to(tl.float32) * LOG2_E
        mass = tl.full((ROWS,), 1, tl.float32)
    else:
        top, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    low = 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS
    diagonal = position // KEYS * KEYS
    high = prefix + tl.minimum(tl.cdiv(first + ROWS, GROUP), queries)
    for masked in tl.static_range(2):  # Only the tiles from the diagonal on need the causal mask.
        for key in range(diagonal if masked else low, high if masked else diagonal, KEYS):
            keys = key + tl.arange(0, KEYS)
            k = _load(ks, k_start, keys, high, 1, HEADS, SIZE, WIDTH)
            v = _load(vs, k_start, keys, high, 1, HEADS, SIZE, WIDTH)
            distance = (prefix + rows // GROUP)[:, None] - keys[None, :]
            scores, slope = _scores(q, k, distance, scale, CAP, WINDOW, masked)
            if grads is not None:
                change = tl.exp2(scores - top[:, None]) * (tl.dot(grad, tl.trans(v)) - delta[:, None])
                total = tl.dot((change * slope).to(k.dtype), k, total)
            else:
                higher = tl.maximum(top, tl.max(scores, 1))
                probs, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
                top, mass = higher, mass * shrink + tl.sum(probs, 1)
                total = tl.dot(probs.to(v.dtype), v, total * shrink[:, None])
    if grads is None:
        tl.store(logsumexps + stats, top + tl.log2(mass), inside)
    target = outs if grads is None else q_grads
    pointers, exist = _tile(target, q_start, rows, count, GROUP, HEADS, SIZE, WIDTH)
    tl.store(pointers, total * ((1 / mass)[:, None] if grads is None else scale), exist)


@triton.jit(do_not_specialize=["tokens"])
def by_keys(qs, ks, vs, logsumexps, grads, deltas, k_grads, v_grads, cu_q, cu_k, tokens, scale,
            CAP: constexpr, WINDOW: constexpr, GROUP: constexpr, HEADS: constexpr, SIZE: constexpr,
            WIDTH: constexpr, ROWS: constexpr, KEYS: constexpr):  # fmt: skip
    """The gradients of some keys and their values."""
    q_start, k_start, queries, prefix = _document(cu_q, cu_k)
    key, length = tl.program_id(0) * KEYS, prefix + queries
    if key >= length:
        return
    keys, stats = key + tl.arange(0, KEYS), (tl.program_id(2) * tokens + q_start) * GROUP
    k = _load(ks, k_start, keys, length, 1, HEADS, SIZE, WIDTH)
    v = _load(vs, k_start, keys, length, 1, HEADS, SIZE, WIDTH)
    k_grad, v_grad = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    count = (queries if WINDOW is None else tl.minimum(queries, key + KEYS + WINDOW - prefix)) * GROUP
    low = tl.maximum(key - prefix, 0) * GROUP
    below = tl.minimum(low + tl.cdiv(tl.maximum(key + KEYS - prefix, 0) * GROUP - low, ROWS) * ROWS, count)
    for stage in tl.static_range(2):
        for first in range(below if stage else low, count if stage else below, ROWS):
            rows = first + tl.arange(0, ROWS)
            q = _load(qs, q_start, rows, count, GROUP, HEADS, SIZE, WIDTH)
            grad = _load(grads, q_start, rows, count, GROUP, HEADS, SIZE, WIDTH)
            top = tl.load(logsumexps + stats + rows, rows < count, 0)
            delta = tl.load(deltas + stats + rows, rows < count, 0)
            distance = (prefix + rows // GROUP)[None, :] - keys[:, None]
            scores, slope = _scores(k, q, distance, scale, CAP, WINDOW, stage == 0)
            probs = tl.exp2(scores - top[None, :])
            v_grad = tl.dot(probs.to(q.dtype), grad, v_grad)
            change = probs * (tl.dot(v, tl.trans(grad)) - delta[None, :])
            k_grad = tl.dot((change * slope).to(q.dtype), q, k_grad)
    pointers, exist = _tile(k_grads, k_start, keys, length, 1, HEADS, SIZE, WIDTH)
    tl.store(pointers, k_grad * scale, exist)
    pointers, exist = _tile(v_grads, k_start, keys, length, 1, HEADS, SIZE, WIDTH)
    tl.store(pointers, v_grad, exist)
