"""The sigmoid focal loss of object detection. As upstream, `focal_loss` here is the module that holds the function."""

from apex.contrib.focal_loss import focal_loss

__all__ = ["focal_loss"]
