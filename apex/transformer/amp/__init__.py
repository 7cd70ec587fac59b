"""Loss scaling for a model that is spread over several processes."""

from apex.transformer.amp.grad_scaler import GradScaler

__all__ = ["GradScaler"]
