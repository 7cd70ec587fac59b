"""Per family of ops: the schema, allocation, autograd and the portable PyTorch form."""
