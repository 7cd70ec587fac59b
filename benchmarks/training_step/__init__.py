"""Whole training steps of nine models, with apex and with its peers."""
