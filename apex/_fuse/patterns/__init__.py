"""One file for each kind of computation that apex.fuse recognises: how to tell it, record it and compute it."""
