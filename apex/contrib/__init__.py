"""Upstream's contrib paths."""
