"""apex: fused optimizers, fused kernels and mixed precision for PyTorch."""
