import pytest
import torch


@pytest.fixture(autouse=True)
def _a_card_with_fp8():
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
