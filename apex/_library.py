"""What a native library's file says about itself, and whether it suits this machine.

Nothing here loads the library: the loader crashes on a damaged file, and cannot unload a wrong one.
"""

import ctypes
import hashlib
import re
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import apex

OLDEST_TORCH = (2, 10)
CONDA_COMMAND = "conda install -c CHANNEL -c conda-forge"
CHANNEL_HINT = "`python recipe/run.py build` in apex's source makes CHANNEL"
PIP_COMMAND = "pip install --extra-index-url INDEX"
INDEX_HINT = "`python recipe/run.py wheel` in apex's source makes INDEX"
# Where a wheel has the library. A conda package has it outside site-packages.
WHEEL_FOLDER = Path(__file__).parent / "_lib"

Version = tuple[int, int]

# Written by csrc/bindings/library.cpp.
_MARKER = re.compile(rb"apex-library version=(\S+) variant=(\w+) driver=(\d+\.\d+) architectures=([\d,]*);")


class Unusable(Exception):
    """A reason, without its cure, why a file is no whole apex library."""


@dataclass(frozen=True)
class Library:
    path: Path
    version: str
    variant: str
    oldest_driver: Version
    architectures: tuple[Version, ...]  # the compute capabilities that have machine code; the newest has PTX too

    @property
    def has_cuda(self) -> bool:
        return bool(self.architectures)

    def runs_on(self, capability: Version) -> bool:
        """Machine code serves later minor versions of its architecture, and PTX serves every later one."""
        same_family = any(built[0] == capability[0] and built <= capability for built in self.architectures)
        return same_family or capability > max(self.architectures)


def parse_version(text: str) -> Version:
    major, minor = re.findall(r"\d+", text)[:2]
    return int(major), int(minor)


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def wheel_requirement(variant: str) -> str:
    """PyPI's `apex` is another project. PyPI admits no local version, so this cannot match it."""
    return f'"apex=={apex.__version__}+{variant.replace("cuda", "cu")}"'


def install_command(variant: str = "") -> str:
    """The cure for a missing or unsuitable library. `variant` may be just "cuda", or empty for whichever suits."""
    spec = f'"apex=*={variant}*"' if variant else "apex"
    with_conda = f"`{CONDA_COMMAND} {spec}` ({CHANNEL_HINT})"
    if variant in ("", "cuda"):
        driver = driver_version() or (0, 0)
        variant = "cuda130" if driver >= (13, 0) else "cuda129" if variant or driver >= (12, 1) else "cpu"
    with_pip = f"`{PIP_COMMAND} {wheel_requirement(variant)}` ({INDEX_HINT})"
    return with_pip if WHEEL_FOLDER.is_dir() else f"{with_conda} or {with_pip}"


def read(path: Path) -> Library:
    try:
        content = path.read_bytes()
        checksum = path.with_name(f"{path.name}.sha256")
        expected = checksum.read_bytes()[:64] if checksum.exists() else None
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    if expected is not None and hashlib.sha256(content).hexdigest().encode() != expected:
        raise Unusable(f"is damaged: it does not match {checksum.name}")
    if _is_cut_short(content):
        raise Unusable("is damaged: its end is missing")
    marker = _MARKER.search(content)
    if not marker:
        raise Unusable("is damaged, or is not apex's library")
    version, variant, driver, architectures = (field.decode(errors="replace") for field in marker.groups())
    capabilities = tuple(divmod(int(number), 10) for number in architectures.split(",") if number)
    return Library(path, version, variant, parse_version(driver), capabilities)


def _is_cut_short(content: bytes) -> bool:
    """Whether an ELF file ends before its last table does. Linux would map it and then die of a bus error."""
    if not content.startswith(b"\x7fELF"):
        return False
    if len(content) < 64:
        return True
    table_offset, entry_size, entries = struct.unpack_from("<40xQ10xHH", content)
    return len(content) < table_offset + entry_size * entries


def driver_version() -> Version | None:
    """The newest CUDA version that the NVIDIA driver runs, or None without one. Does not start CUDA."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0 or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10
