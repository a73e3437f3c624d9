"""A linear layer's matmuls in torchao's float8, forward and backward."""

from collections.abc import Callable
from functools import cache

from torch import Tensor
from torch.nn.functional import pad

from packtune.kernels.quiet import import_torchao


@cache
def float8_linear(emulate: bool) -> Callable[..., Tensor]:
    """A function to use in place of `linear`. 16 must divide both sizes of the weight."""
    import_torchao()
    from torchao.float8.float8_linear import Float8Linear, Float8LinearConfig, matmul_with_hp_or_float8_args

    config = Float8LinearConfig(emulate=emulate)
    kernels = Float8Linear(1, 1, device="meta", config=config).linear_mm_config

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        # 16 must divide the tokens too. Some padding is always added, so that one compiled graph serves.
        padded = pad(x, (0, 0, 0, (len(x) // 16 + 1) * 16 - len(x)))
        output: Tensor = matmul_with_hp_or_float8_args.apply(padded, weight.T, kernels, config)[: len(x)]
        return output.clone()  # Later layers may change it in place.

    return linear
