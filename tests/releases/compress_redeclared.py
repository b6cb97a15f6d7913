"""Each engine's compressor for V4.1, held to what the other stores."""

import os

import pytest_dsv4 as dsv4

v41 = {"ratios": (2, 1), "widths": 512}

if os.environ["ENGINE"] == "vllm":
    from pytest_dsv4.adapters.vllm import compressor

    @dsv4.target("compress", name="other", formats="v4", latent=True, through_fp4=True, **v41)
    class ThroughFp4(compressor.V41):
        pass
else:
    from pytest_dsv4.adapters.sglang import low_ratio_compressor

    @dsv4.target("compress", name="other", **v41)
    class Unrounded(low_ratio_compressor.Torch):
        pass
