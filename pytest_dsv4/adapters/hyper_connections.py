"""What both engines' mHC adapters share."""

import torch

CONSTANTS = (1e-6, 1e-6, 2.0, 20)
"""The epsilons of the pre mix and of Sinkhorn, the post mix's factor, and the rounds."""
NARROW = () if torch.cuda.is_available() else (512, 1536)
"""Widths for the CPU, beside the models'. As with theirs, one is no power of two."""
