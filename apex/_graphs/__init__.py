"""CUDA graphs behind `apex.capture` and `apex.fuse(graphs=True)`. docs/reference/architecture.md has the design."""
