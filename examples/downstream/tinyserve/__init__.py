"""Three steps of serving DeepSeek-V4, in plain torch."""

import torch


def top_k(scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
    """Best first, and the lowest index first among equals."""
    inside = torch.arange(scores.shape[1], device=scores.device) < lengths[:, None]
    order = scores.where(inside, -torch.inf).argsort(dim=1, descending=True, stable=True)
    best = order[:, : out.shape[1]]
    out.fill_(-1)
    out[:, : best.shape[1]] = best.where(inside.gather(1, best), -1)


def decode_lengths(seq_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    places = torch.arange(1 - next_n, 1, dtype=torch.int32, device=seq_lens.device)
    return (seq_lens[:, None] + places).clamp(min=0)


def route(
    logits: torch.Tensor, bias: torch.Tensor, top_k: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    x = logits.float()
    scores = torch.where(x > 20, x, (1 + x.exp()).log()).sqrt()
    ids = (scores + bias).topk(top_k).indices
    taken = scores.gather(1, ids)
    return taken / (taken.sum(1, keepdim=True) + 1e-20) * scale, ids
