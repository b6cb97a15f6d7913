import tinyserve
import torch

import pytest_dsv4 as dsv4


@dsv4.target("topk", k=(512, 1024), ties="lowest", repeatable=True)
def top_k(scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
    tinyserve.top_k(scores, lengths, out)


@dsv4.target("metadata")
def decode_lengths(seq_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    return tinyserve.decode_lengths(seq_lens, next_n)


# Its parameters already have the contract's names.
route = dsv4.target("router", experts=256, top_k=6)(tinyserve.route)

decode = dsv4.pipeline(decode_lengths, top_k)


@dsv4.control("topk.best-first")
def worst_first(scores: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
    tinyserve.top_k(scores, lengths, out)
    out.copy_(out.flip(1).where((out >= 0).all(1, keepdim=True), out))
