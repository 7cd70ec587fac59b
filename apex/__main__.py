"""`python -m apex`: reports what is installed and what is in its way, and checks an optimizer step on each device."""

import platform
import sys

import torch

import apex
from apex import _conflicts, _library


def _step_error(device: torch.device) -> float:
    """How far two steps of FusedAdam end from those of torch's AdamW in float64."""
    start, *gradients = torch.randn(3, 10_007, generator=torch.Generator().manual_seed(0))
    ours, reference = start.to(device, copy=True), start.double()
    for parameter, optimizer_class in ((ours, apex.optimizers.FusedAdam), (reference, torch.optim.AdamW)):
        optimizer = optimizer_class([parameter], lr=0.1, weight_decay=0.1)
        for gradient in gradients:
            parameter.grad = gradient.to(parameter)
            optimizer.step()
    return (ours.cpu() - reference).abs().max().item()


def _check(device: torch.device) -> bool:
    from apex import _native

    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    try:
        backend = "native" if _native.serves(device) else "portable"
        error = _step_error(device)
    except RuntimeError as fault:
        print(f"{name}: FAILED: {fault}", file=sys.stderr)
        return False
    if not error < 1e-5:
        print(f"{name}: FAILED: a {backend} FusedAdam step is off by {error:.3g}", file=sys.stderr)
        return False
    print(f"{name}: {backend}, a FusedAdam step is correct")
    return True


def _report(faults: list[str]) -> bool:
    sys.stdout.flush()
    for fault in faults:
        print(f"FAILED: {fault}", file=sys.stderr)
    return bool(faults)


def main() -> int:
    driver = _library.driver_version()
    print(f"apex {getattr(apex, '__version__', 'of an unknown version')} in {_conflicts.PACKAGE}")
    for folder in _conflicts.hidden_copies():
        print(f"this one hides the apex in {folder}; to use that, run from another folder or correct PYTHONPATH")
    print(f"python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"torch {torch.__version__}, " + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"))
    print(f"NVIDIA driver: {f'for CUDA {_library.dotted(driver)}' if driver else 'none'}", flush=True)
    if _report(_conflicts.faults()):
        return 1

    from apex import _native, _torch  # only now: among another apex's files, these imports may fail

    try:
        library = _native.load()
        if library is None:
            print(f"variant: Python layer alone; get the kernels with {_library.install_command()}")
        else:
            print(f"variant: {library.variant}, from {library.path}")
            _native.check_driver(library)
    except _native.InstallationError as fault:
        _report([str(fault)])
        return 1
    torch_has_changed = _report(_torch.failures())
    if not torch_has_changed:
        print(f"torch's private names: all {len(_torch.NAMES)} behave as apex expects")
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    failures = [device for device in devices if not _check(device)]
    return 1 if failures or torch_has_changed else 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a path may not fit a pipe's code page
    sys.exit(main())
