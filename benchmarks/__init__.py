"""Speed targets, each measured beside its peers and the memory floor in one run."""
