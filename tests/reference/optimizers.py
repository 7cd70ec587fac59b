"""The update rules in float64, written from their formulas. Each steps lists of tensors in place."""

import torch


class Reference:
    def __init__(self, params, **options):
        self.params = [param.detach().cpu().double().clone() for param in params]
        self.options, self.state, self.t = options, [{} for _ in params], 0

    def step(self, grads):
        self.t += 1
        grads = [None if grad is None else grad.detach().cpu().double() for grad in grads]
        factor = self.clip_factor(sum(float(grad.square().sum()) for grad in grads if grad is not None) ** 0.5)
        options = {key: value for key, value in self.options.items() if key != "max_grad_norm"}
        for param, grad, state in zip(self.params, grads, self.state, strict=True):
            if grad is not None:
                self.update(param, grad * factor, state, **options)

    def clip_factor(self, norm):
        limit = self.options.get("max_grad_norm")
        return min(1, limit / (norm + 1e-6)) if limit else 1

    def corrections(self, betas, corrected):
        return [1 - beta**self.t if corrected else 1 for beta in betas]


class Adam(Reference):
    def direction(self, p, g, state, betas, eps, weight_decay, adam_w_mode, bias_correction, grad_averaging=True):
        d = g if adam_w_mode else g + weight_decay * p
        state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0] if grad_averaging else 1) * d
        state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * d**2
        c1, c2 = self.corrections(betas, bias_correction)
        return state["m"] / c1 / ((state["v"] / c2).sqrt() + eps) + (weight_decay * p if adam_w_mode else 0)

    def update(
        self, p, g, state, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, adam_w_mode=True, bias_correction=True
    ):
        p -= lr * self.direction(p, g, state, betas, eps, weight_decay, adam_w_mode, bias_correction)


class Lamb(Adam):
    def clip_factor(self, norm):
        limit = self.options.get("max_grad_norm", 1.0)
        return limit / norm if limit and norm > limit else 1

    def update(
        self,
        p,
        g,
        state,
        lr,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0.01,
        adam_w_mode=True,
        bias_correction=True,
        grad_averaging=True,
        use_nvlamb=False,
    ):
        u = self.direction(p, g, state, betas, eps, weight_decay, adam_w_mode, bias_correction, grad_averaging)
        trusted = (weight_decay or use_nvlamb) and p.norm() and u.norm()
        p -= lr * (p.norm() / u.norm() if trusted else 1) * u


class Sgd(Reference):
    def update(self, p, g, state, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, wd_after_momentum=False):
        d = g if wd_after_momentum else g + weight_decay * p
        if momentum:
            state["b"] = momentum * state["b"] + (1 - dampening) * d if state else d
            d = d + momentum * state["b"] if nesterov else state["b"]
        p -= lr * (d + weight_decay * p if wd_after_momentum else d)


class Adagrad(Reference):
    def update(self, p, g, state, lr, eps=1e-10, weight_decay=0, adagrad_w_mode=False):
        d = g if adagrad_w_mode else g + weight_decay * p
        state["h"] = state.get("h", 0) + d**2
        p -= lr * (d / (state["h"].sqrt() + eps) + (weight_decay * p if adagrad_w_mode else 0))


class NovoGrad(Reference):
    def update(
        self,
        p,
        g,
        state,
        lr,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0,
        bias_correction=True,
        reg_inside_moment=False,
        grad_averaging=True,
        norm_type=2,
        init_zero=False,
    ):
        norm = g.norm() if norm_type == 2 or not g.numel() else g.abs().max()
        n = state.get("n", 0 if init_zero else norm)
        power = norm_type or 1
        state["n"] = (betas[1] * n**power + (1 - betas[1]) * norm**power) ** (1 / power)
        c1, c2 = self.corrections(betas, bias_correction)
        divisor, weight = state["n"] / c2**0.5 + eps, 1 - betas[0] if grad_averaging else 1
        state["m"] = betas[0] * state.get("m", 0) + weight * (
            g / divisor + weight_decay * p if reg_inside_moment else g
        )
        p -= lr * (state["m"] / c1 if reg_inside_moment else state["m"] / (c1 * divisor) + weight_decay * p)


def assert_near(got, want, tolerance=None):
    """Allows a few roundings in `got`'s dtype, relative to an element's size plus one."""
    tolerance = (
        tolerance or {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}[got.dtype]
    )
    torch.testing.assert_close(
        got.detach().cpu().double(), want.detach().cpu().double(), rtol=tolerance, atol=tolerance
    )
