"""Repacks a channel's conda packages as wheels, in a folder that pip and uv can use as an index. Compiles nothing.

    python recipe/wheels.py CHANNEL INDEX [VARIANT ...]

Without a VARIANT it takes them all. Needs conda-package-streaming, which comes with conda.
"""

import argparse
import base64
import csv
import hashlib
import io
import re
import zipfile
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from conda_package_streaming.package_streaming import stream_conda_component

# The recipe builds on glibc 2.28, and links the C++ runtime statically.
TAGS = {"linux-64": "manylinux_2_28_x86_64", "linux-aarch64": "manylinux_2_28_aarch64", "win-64": "win_amd64"}
LIBRARY_FOLDER = "apex/_lib"  # as in apex/_library.py
# What pip left in the metadata when it installed the Python layer for conda.
OF_THAT_INSTALL = {"INSTALLER", "RECORD", "REQUESTED", "WHEEL", "direct_url.json"}


def contents(package: Path) -> dict[PurePosixPath, bytes]:
    files = {}
    for archive, member in stream_conda_component(str(package)):
        if member.isfile() and not member.name.startswith("info/"):
            files[PurePosixPath(member.name)] = archive.extractfile(member).read()
    return files


def version_and_variant(package: Path) -> tuple[str, str]:
    _, version, build = package.name.split("-")
    return version, build.partition("_")[0]


def local_version(variant: str) -> str:
    """As torch spells it: cu130 for cuda130."""
    return variant.replace("cuda", "cu")


def record(files: dict[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        rows.writerow([name, f"sha256={digest}", len(content)])
    rows.writerow([own_name, "", ""])
    return text.getvalue().encode()


def write_wheel(python_layer: Path, package: Path, index: Path) -> Path:
    version, variant = version_and_variant(package)
    version, tag = f"{version}+{local_version(variant)}", f"py3-none-{TAGS[package.parent.name]}"
    info = f"apex-{version}.dist-info"

    files = {f"{LIBRARY_FOLDER}/{path.name}": content for path, content in sorted(contents(package).items())}
    metadata = {}
    for path, content in sorted(contents(python_layer).items()):
        top, *rest = path.relative_to("site-packages").parts
        if not top.endswith(".dist-info"):
            files["/".join([top, *rest])] = content
        elif path.name not in OF_THAT_INSTALL:
            metadata["/".join(rest)] = content
    metadata["METADATA"] = re.sub(rb"(?m)^Version: \S+", f"Version: {version}".encode(), metadata["METADATA"], count=1)
    metadata["WHEEL"] = f"Wheel-Version: 1.0\nGenerator: apex\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    files |= {f"{info}/{name}": content for name, content in metadata.items()}
    files[f"{info}/RECORD"] = record(files, f"{info}/RECORD")

    wheel = index / f"apex-{version}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # with no date, so that the same packages give the same hash
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel


def write_page(path: Path, links: dict[str, str]) -> None:
    anchors = "".join(f'<a href="{address}">{text}</a><br>\n' for text, address in links.items())
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"<!DOCTYPE html>\n<html><body>\n{anchors}</body></html>\n", encoding="utf-8")


def write_index(channel: Path, index: Path, variants: list[str]) -> list[Path]:
    """Variants that the index already has are repacked too, or dropped if the channel no longer has them."""
    earlier = list(index.glob("apex-*+*.whl"))
    wanted = {*map(local_version, variants), *(re.split(r"[+-]", wheel.name)[2] for wheel in earlier)}
    pairs = []
    for package in sorted(path for subdir in TAGS for path in channel.glob(f"{subdir}/apex-[0-9]*.conda")):
        version, variant = version_and_variant(package)
        if not variants or local_version(variant) in wanted:
            build = package.stem.rpartition("_")[2]
            python_layer = channel / f"noarch/apex-python-{version}-py_{build}.conda"
            if not python_layer.exists():
                raise SystemExit(f"{package} needs {python_layer}; copy that package into the channel")
            pairs.append((python_layer, package))
    found = {version_and_variant(package)[1] for _, package in pairs}
    if missing := " ".join(sorted(set(variants) - found)) or not found:
        named = f" for {missing}" if variants else ""
        raise SystemExit(f"{channel} has no apex package{named}; fill it with `python recipe/run.py build`")

    for wheel in earlier:
        wheel.unlink()
    index.mkdir(parents=True, exist_ok=True)
    wheels = sorted({write_wheel(*pair, index) for pair in pairs})
    links = {
        each.name: f"../{quote(each.name)}#sha256={hashlib.sha256(each.read_bytes()).hexdigest()}" for each in wheels
    }
    write_page(index / "apex/index.html", links)
    write_page(index / "index.html", {"apex": "apex/"})
    return wheels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("channel", type=Path)
    parser.add_argument("index", type=Path)
    parser.add_argument("variants", nargs="*")
    print(*write_index(**vars(parser.parse_args())), sep="\n")
