"""apex/_torch.py: the private names of torch that apex leans on."""

import pytest
import torch

from apex import _torch

each_name = pytest.mark.parametrize("name", _torch.NAMES, ids=lambda name: name.path)


@each_name
def test_this_torch_has_it_and_it_does_what_we_expect(name):
    _torch._find(name.path)
    assert name.check(name.used)


@pytest.mark.parametrize("name", [name for name in _torch.NAMES if name.public], ids=lambda name: name.path)
def test_the_public_path_does_the_same(name):
    assert name.check(name.public)


def test_a_missing_name_takes_the_public_path_or_names_the_torch_to_install(monkeypatch):
    monkeypatch.setattr(_torch, "NAMES", [])
    assert _torch._private("torch._gone", lambda used: used(-1) == 1, abs) is abs
    missing = _torch._private("torch._C._gone.too", lambda used: used())
    with pytest.raises(RuntimeError, match=r"needs torch._C._gone.too, .* a torch from 2.10 to 2.\d+"):
        missing()
    _torch._private("torch._foreach_zero_", lambda used: False)
    assert [message.split()[2] for message in _torch.failures()] == ["torch._C._gone.too,", "torch._foreach_zero_,"]


def test_checks_pass_and_draw_no_random_number():
    state = torch.get_rng_state()
    with torch.no_grad():
        assert _torch.failures() == []
    assert torch.equal(torch.get_rng_state(), state)
