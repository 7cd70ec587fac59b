"""Whole training steps, with apex and with its peers."""
