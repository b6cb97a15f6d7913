"""What SGLang's attention on paged caches shares: a window cache, and at times a compressed one."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from pytest_dsv4.adapters.sglang import RELEASE
from pytest_dsv4.core.declaring import target

attention_target = functools.partial(target, "attention", version=str(RELEASE), serves="default")


class Paged:
    """Gives `attend` FlashMLA's keywords, which is how SGLang's backend holds these tensors."""

    def __call__(
        self,
        q: Tensor,
        paged_kv: Tensor,
        indices: Tensor,
        scale: float,
        lengths: Tensor | None,
        sink: Tensor | None,
        extra_paged_kv: Tensor | None,
        extra_indices: Tensor | None,
        extra_lengths: Tensor | None,
    ) -> Tensor:
        out = self.attend(
            q=q[:, None],
            k_cache=paged_kv,
            indices=indices[:, None],
            topk_length=lengths,
            attn_sink=sink,
            head_dim_v=q.shape[2],
            softmax_scale=scale,
            extra_k_cache=extra_paged_kv,
            extra_indices_in_kvcache=None if extra_indices is None else extra_indices[:, None],
            extra_topk_length=extra_lengths,
        )
        return out[:, 0]

    def attend(self, **call: Any) -> Tensor:
        """[tokens, 1, heads, 512]"""
        raise NotImplementedError
