"""Put fused GPU kernels in place of a model's norms, gated activations, RoPE and adapters.

Names only suggest what a module does. It is replaced if it gives the kernel's outputs and gradients on a CPU.
"""

import copy
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from packtune.kernels.check import fault, random_inputs
from packtune.kernels.gpu import fused
from packtune.kernels.linear import linear
from packtune.model.packed import PackedModel

ROTARY = "apply_rotary_pos_emb"  # a function beside each family's attention class


def fuse_layers(model: PackedModel) -> None:
    """Call it after any `compile_layers`. It leaves to the compiler what that has taken on."""
    architecture, device = model.architecture, model.head.weight.device
    if not fused.wanted(device):
        return
    layers = zip(architecture.layers, model.layer_forwards, strict=True)
    compiled = tuple(f"{layer.name}." for layer, forward in layers if not inspect.ismethod(forward))
    experts, attention = (
        {each.module for each in kind} for kind in (architecture.experts, architecture.attention)
    )
    if triton := fused.usable(device):
        model.softmax = fused.softmax_and_logsumexp
    for name, twin in architecture.network.named_modules():  # The twin has no adapters and is not sharded.
        if name.startswith(compiled) and name not in experts:
            continue
        module: Any = model.get_submodule(name)
        if "Norm" in type(twin).__name__:
            _fuse_norm(module, twin, model.dtype, triton)
        elif type(twin) is nn.Linear and getattr(module, "lora_A", None) is not None:
            module.project = partial(_project, module, module.project)
        elif triton and name in attention:
            _fuse_rotary(module)
        elif triton and re.search("MLP|Experts|FeedForward", type(twin).__name__):
            _fuse_gate(module, twin)


def _project(module: Any, own: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    """A linear layer with an adapter. Dropout, float8 and evaluation keep to the layer's own code."""
    if module.dropout or module.export_dtype or module.matmul is not linear:
        return own(x)
    weight = partial(module.quantized.decoded if module.quantized else module.weight.to, x.dtype)
    return fused.low_rank(x, module.lora_A, module.lora_B, weight, module.scale)


def _rms_norm(weight: Any, x: Tensor, gate: Any = None, *, eps: float, plus_one: bool, multiply: Any) -> Any:
    y = functional.rms_norm(x, x.shape[-1:], None if plus_one else weight, eps)
    y = torch.addcmul(y, y, weight) if plus_one else y  # 1 + weight would lose the weight's low bits.
    return y if gate is None else multiply(gate, y, fused.SILU)


def _fuse_norm(module: Any, twin: Any, dtype: torch.dtype, triton: bool) -> None:
    eps, weights = getattr(twin, "variance_epsilon", getattr(twin, "eps", None)), twin.state_dict()
    count, own = len(inspect.signature(twin.forward).parameters), module.forward
    if not isinstance(eps, float) or weights.keys() - {"weight"} or count > 1 + triton:
        return
    shapes = [x.shape for x in weights.values()]
    shapes = [(2, 3, shapes[0][-1] if shapes else 24)] * count + shapes

    def call(function: Callable[..., Any], x: Tensor, *others: Tensor) -> Any:
        x = x * x.new_tensor([[eps**0.5], [1], [100]])  # where eps matters, and where a clamp would
        return function(others[-1] if weights else None, x, *others[: count - 1])

    def reference(weight: Any, *xs: Tensor) -> Any:
        return functional_call(twin, dict.fromkeys(weights, weight), xs)

    def forward(norm: Callable[..., Tensor], *xs: Any, **options: Any) -> Any:
        weight = module.weight if weights else None
        usual = len(xs) == count and all(
            x is not None and (x.dtype, x.shape) == (dtype, xs[0].shape) for x in xs
        )
        fits = usual and not options and (weight is None or weight.dtype == dtype)
        return norm(weight, *xs, multiply=fused.gate) if fits else own(*xs, **options)

    for norm in (partial(_rms_norm, eps=eps, plus_one=plus_one) for plus_one in (False, True)):
        pair = partial(call, partial(norm, multiply=fused.plain_gate)), partial(call, reference)
        if not any(fault(*pair, random_inputs("cpu", each, *shapes)) for each in {torch.float32, dtype}):
            module.forward = partial(forward, norm)
            return


class _Pending:
    """Stands for an activation of x until that is multiplied. Any other use of it is an error."""

    def __init__(self, x: Tensor, curve: fused.Curve, multiply: Any) -> None:
        self.x, self.curve, self.multiply = x, curve, multiply

    def __mul__(self, up: Any) -> Any:
        alike = isinstance(up, Tensor) and (up.shape, up.dtype) == (self.x.shape, self.x.dtype)
        return (self.multiply if alike else fused.plain_gate)(self.x, up, self.curve)

    __rmul__ = __mul__


def _fuse_gate(module: Any, twin: Any) -> None:
    """Fuse `activation(gate) * up`, wherever in its own code an MLP or a module of experts has that."""
    key = next((name for name, _ in twin.named_children() if name.startswith("act")), None)
    width = next((child.in_features for child in twin.children() if isinstance(child, nn.Linear)), 0)
    if not key or not (width or getattr(twin, "has_gate", False)):
        return
    for curve in (fused.SILU, fused.GELU_TANH):
        plain = partial(fused.plain_gate, up=1, curve=curve)
        far = torch.tensor([-30.0, 30, 300]).requires_grad_()  # where a clamp would act
        if any(fault(plain, getattr(twin, key), xs) for xs in (random_inputs("cpu", far.dtype, [99]), [far])):
            continue
        trial = copy.deepcopy(twin)
        getattr(trial, key).forward = partial(_Pending, curve=curve, multiply=fused.plain_gate)
        with suppress(Exception):  # It does something else with the activation.
            x = torch.empty(1, 2, width or 16, dtype=torch.bfloat16, device="meta")
            if isinstance(trial(x) if width else trial._apply_gate(x[0]), Tensor):
                getattr(module, key).forward = partial(_Pending, curve=curve, multiply=fused.gate)


def _fuse_rotary(module: Any) -> None:
    names, attend = inspect.unwrap(module.forward).__globals__, module.forward
    if not (own := names.get(ROTARY)):
        return

    def forward(*args: Any, **options: Any) -> Any:
        names[ROTARY] = partial(_rotate, own)  # for this call only, which leaves other models alone
        try:
            return attend(*args, **options)
        finally:
            names[ROTARY] = own

    module.forward = forward


def _rotate(own: Any, *args: Any, **options: Any) -> Any:
    """In place of own(q, k, cos, sin) or own(x, cos, sin), which may be told the heads' dimension."""
    dims, head_dim = [getattr(x, "ndim", None) for x in args], options.get("unsqueeze_dim", 1)
    if dims in ([4, 4, 3, 3], [4, 3, 3]) and options in ({}, {"unsqueeze_dim": 1}, {"unsqueeze_dim": 2}):
        *xs, cos, sin = args
        whole = all((len(x), x.shape[3 - head_dim]) == (1, cos.shape[1]) for x in xs) and len(cos) == 1
        kinds = [(x.shape[-1], x.dtype) for x in args]
        if whole and not (cos.requires_grad or sin.requires_grad) and _rotates_alike(own, *kinds, **options):
            rotated = tuple(fused.rotate(x, cos, sin, head_dim) for x in xs)
            return rotated if len(xs) == 2 else rotated[0]
    return own(*args, **options)


@cache
def _rotates_alike(own: Any, *kinds: tuple[int, torch.dtype], **options: int) -> bool:
    head_dim = options.get("unsqueeze_dim", 1)
    shapes: list[tuple[int, ...]] = [(1, 3, 5, size) for size, _ in kinds[:-2]]
    shapes += [(1, (5, 3)[head_dim - 1], size) for size, _ in kinds[-2:]]
    drawn = random_inputs("cpu", torch.float32, *shapes)
    inputs = [x.to(dtype) for x, (_, dtype) in zip(drawn, kinds, strict=True)]

    def plain(*args: Tensor) -> list[Tensor]:
        return [fused.plain_rotate(x, args[-2], args[-1], head_dim) for x in args[:-2]]

    return not fault(plain, partial(own, **options), [x.detach().requires_grad_() for x in inputs])
