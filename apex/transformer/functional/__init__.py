"""Fused attention softmax and rotary embeddings."""
