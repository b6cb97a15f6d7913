"""One folder for each contract: its case, strategies, tensors and oracle."""
