"""One command for each figure in docs/figures.md."""
