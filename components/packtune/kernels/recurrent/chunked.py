"""The gated delta rule and Mamba-2's rule, in plain torch. For each head and token, with S the state:

    S = exp(log_decay) S
    S = S + outer(k, u),  where u = beta (v - k S) in the delta rule, and u = beta v in Mamba-2
    output = q S

Within a chunk of tokens this is attention with a decay, so only one state is made for each chunk. Mamba-2's
matmuls are in the dtype of v. The rest is in fp32: in bf16, the delta rule is several percent off for keys
that are alike.
"""

import torch
from torch import Tensor

CHUNK = 64  # tokens at most; it changes only speed and rounding, so config.json's chunk_size is not read
FORGOTTEN = -30.0  # Log-decays stop here, short of the denormal numbers that slow a CPU down.


def chunk_shape(length: int) -> tuple[int, int]:
    """The number and the size of the chunks that hold `length` tokens with the least padding."""
    count = -(-length // CHUNK)
    return count, -(-length // count)


def chunked_scan(
    inputs: list[Tensor], state: Tensor | None, delta: bool, keep_state: bool
) -> tuple[Tensor, Tensor | None]:
    """The output, shaped like v, and with `keep_state` the last state. A `state` of None is zeros.

    The inputs are those of `scan`, as [batch, chunks, tokens, ...].
    """
    # [chunks, batch, groups, tokens, ...], where a group is the heads that have the same q and k
    (q, k, v, log_decay, beta), dtype = inputs, inputs[2].dtype
    q, k, v = (x.float() if delta and dtype == torch.bfloat16 else x for x in (q, k, v))
    if delta and (copies := v.shape[3] // k.shape[3]) > 1:  # Each head reads its own state with k.
        q, k = (x.repeat_interleave(copies, dim=3) for x in (q, k))
    v, log_decay, beta = (x.unflatten(3, (k.shape[3], -1)) for x in (v, log_decay, beta))
    q, k, v, log_decay, beta = (
        x.transpose(0, 1).transpose(2, 3).contiguous() for x in (q, k, v, log_decay, beta)
    )
    logs = log_decay.cumsum(dim=3)
    from_start, to_end = _decay(logs)[..., None], _decay(logs[:, :, :, -1:] - logs)[..., None]
    logs = logs.mT.contiguous()
    between = _decay(logs[..., None] - logs[..., None, :])  # [..., heads of a group, tokens, tokens]

    if delta:
        # Each u depends on the chunk's earlier ones. Solved for all at once, u = mixed v - erased S.
        solved = _solve(k, beta)
        u = ((solved * between.squeeze(3)) @ v.squeeze(4)).unsqueeze(4)
        erased = ((solved * from_start.squeeze(4)) @ k).unbind()
    else:
        u = (v * beta[..., None]).to(v.dtype)

    updates, from_state = list(u), []
    for chunk, (queries, keys, kept, fading) in enumerate(
        zip(q, k, from_start[:, :, :, -1:], to_end, strict=True)
    ):
        if state is None:
            from_state.append(torch.zeros_like(updates[chunk]))
        else:
            matrix = state.flatten(3).to(v.dtype)  # from [batch, groups, key size, heads, value size]
            from_state.append((queries @ matrix).view_as(updates[chunk]))
            if delta:
                updates[chunk] = updates[chunk] - (erased[chunk] @ matrix).unsqueeze(3)
        if keep_state or chunk + 1 < len(q):
            added = (keys.mT @ (updates[chunk] * fading).to(v.dtype).flatten(3)).unflatten(3, v.shape[4:])
            state = added.float() if state is None else added.addcmul(state, kept)

    scores = ((q @ k.mT).tril().unsqueeze(3) * between).to(v.dtype)
    within = (scores @ (torch.stack(updates) if delta else u).transpose(3, 4)).transpose(3, 4)
    output = within.addcmul(torch.stack(from_state), from_start).to(dtype)
    return output.transpose(2, 3).transpose(0, 1).flatten(3, 4), state if keep_state else None


def _solve(k: Tensor, beta: Tensor) -> Tensor:
    """(I + L)^-1 diag(beta), where L is beta k k^T below the diagonal. The decays factor out of this."""
    overlaps, diagonal = (k @ k.mT) * beta, beta.squeeze(-1).diag_embed()
    solved: Tensor = torch.linalg.solve_triangular(overlaps, diagonal, upper=False, unitriangular=True)
    return solved


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp(FORGOTTEN, 0).exp()
