"""Multiply by the layers' matrices in torchao's float8, forward and backward. The head is left as it is."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from packtune.errors import UserError
from packtune.model.quiet_torchao import import_torchao
from packtune.model.spec import DecoderSpec


def check_float8(spec: DecoderSpec, device: torch.device | None = None) -> None:
    matrices = (sizes for kind in spec.kinds for sizes in spec.matrices(kind).values())
    if odd := [size for sizes in matrices for size in sizes if size % 16]:
        raise UserError(
            f"float8 needs sizes that 16 divides, and the model has {odd[0]}. Unset train.float8."
        )
    if device and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError("This GPU has no float8, which needs compute capability 8.9. Unset train.float8.")


def use_float8(model: nn.Module, emulate: bool) -> None:
    """Replace each linear layer's `product`. Fused products would pass over torchao's own layers."""
    import_torchao()
    from torchao.float8.float8_linear import Float8Linear, Float8LinearConfig, matmul_with_hp_or_float8_args

    config = Float8LinearConfig(emulate=emulate)
    kernels = Float8Linear(1, 1, device="meta", config=config).linear_mm_config

    def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # 16 must divide the tokens too. Some padding is always added, so that one compiled graph serves.
        padded = pad(x, (0, 0, 0, (len(x) // 16 + 1) * 16 - len(x)))
        output: Tensor = matmul_with_hp_or_float8_args.apply(padded, weight.T, kernels, config)[: len(x)]
        return output.clone() if bias is None else output + bias  # Adapters add to it in place.

    for module in model.modules():
        if hasattr(module, "product"):
            module.product = product  # type: ignore[assignment]
