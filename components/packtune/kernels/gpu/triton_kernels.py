"""The Triton kernels that fused.py launches. They compute in fp32 and index in int64. `by_` is a stride."""

# mypy: ignore-errors
import triton
import triton.language as tl
from triton.language import constexpr

from packtune.kernels.gpu.triton_attention import by_keys, by_queries  # noqa: F401


@triton.jit
def _places(count, BLOCK: constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return places, places < count


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside).to(tl.float32)


@triton.jit
def gate(xs, ups, grads, out, up_grads, by_x, by_up, a, b, count, WIDTH: constexpr, BLOCK: constexpr):
    """x sigmoid(a x + b x^3) up. Given its gradient, those of x and up instead."""
    i, inside = _places(count, BLOCK)
    x = _load(xs + i // WIDTH * by_x + i % WIDTH, inside)
    up = _load(ups + i // WIDTH * by_up + i % WIDTH, inside)
    sigmoid = tl.sigmoid(x * (a + b * x * x))
    if grads is None:
        tl.store(out + i, x * sigmoid * up, inside)
    else:
        grad = _load(grads + i, inside) * sigmoid
        tl.store(out + i, grad * up * (1 + x * (1 - sigmoid) * (a + 3 * b * x * x)), inside)
        tl.store(up_grads + i, grad * x, inside)


@triton.jit
def rotate(xs, cos, sin, out, by_token, by_head, heads: constexpr, size: constexpr, half: constexpr,
           back: constexpr, count, BLOCK: constexpr):  # fmt: skip
    """Rotate each value of a head's first half with its partner in the second, or go `back` through that."""
    i, inside = _places(count, BLOCK)
    token, head, column = i // (half * heads), i // half % heads, i % half
    xs += token * by_token + head * by_head + column
    out += i // half * size + column
    angle = token * 2 * half + column
    x, y = _load(xs, inside), _load(xs + half, inside)
    x_sin, y_sin = _load(sin + angle, inside), _load(sin + angle + half, inside)
    if back:
        x_sin, y_sin = -y_sin, -x_sin
    tl.store(out, x * _load(cos + angle, inside) - y * x_sin, inside)
    tl.store(out + half, y * _load(cos + angle + half, inside) + x * y_sin, inside)


@triton.jit
def softmax(logits, logsumexps, width, CAP: constexpr, BLOCK: constexpr):
    """One program for each row, which it reads twice and overwrites."""
    logits += tl.program_id(0).to(tl.int64) * width
    top, total = -1e30, 0.0  # not -inf, which a whole block may be
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(logits + i, i < width, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(x))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
    logsumexp = top + tl.log(total)
    tl.store(logsumexps + tl.program_id(0), logsumexp)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = _load(logits + i, i < width)
        slope = 1.0 if CAP is None else tl.maximum(1 - (x / CAP) * (x / CAP), 0)
        tl.store(logits + i, tl.exp(x - logsumexp) * slope, i < width)


@triton.jit
def nf4(codes, pairs, scales, factors, mean, out, count, SIZE: constexpr, RUN: constexpr, BLOCK: constexpr):
    """A byte is the code of a pair of values. `SIZE` values share a scale, and `RUN` scales a factor."""
    i, inside = _places(count, BLOCK)
    value = _load(pairs + 2 * tl.load(codes + i // 2, inside, 0).to(tl.int32) + i % 2, inside)
    scale = tl.div_rn(_load(scales + i // SIZE, inside), _load(factors + i // (SIZE * RUN), inside))
    tl.store(out + i, value * (scale + tl.load(mean)), inside)


@triton.jit
def adamw(weights, remainders, means, squares, grads, row_bits, column_bits, grad_scale, decay, step_size,
          mean_rate, square_rate, correction, eps, count, WIDTH: constexpr, BLOCK: constexpr):  # fmt: skip
    """Join each master, update it and split it again, as rounding.py does."""
    i, inside = _places(count, BLOCK)
    noise = tl.load(row_bits + i // WIDTH, inside) ^ tl.load(column_bits + i % WIDTH, inside)
    error = ((tl.load(remainders + i, inside).to(tl.int32) + noise) & 0xFFFF) - noise
    master = ((tl.load(weights + i, inside).to(tl.int32) << 16) + error).to(tl.float32, bitcast=True)
    grad = _load(grads + i, inside) / tl.load(grad_scale)
    mean, square = _load(means + i, inside), _load(squares + i, inside)
    mean += (grad - mean) * mean_rate
    square += (grad * grad - square) * square_rate
    master -= decay * master + step_size * mean / (tl.sqrt(square) / correction + eps)
    bits = master.to(tl.int32, bitcast=True)
    tl.store(weights + i, ((bits + noise) >> 16).to(tl.int16), inside)
    tl.store(remainders + i, bits.to(tl.int16), inside)
    tl.store(means + i, mean, inside)
    tl.store(squares + i, square, inside)
