"""Operations on whole lists of tensors: the engine of the optimizers and of `amp_C`."""
