"""Builds apex with its conda recipe, installs it from a local channel, and runs things on it.

  demo [FILE] [OPTION ...]   train a small GPT on FILE, or on Python's docstrings (`demo --help` lists the options)
  test [PYTEST_ARG ...]      run the tests against the installed package
  build [VARIANT ...]        fill the channel and print its path; by default with what this machine's driver can run
  wheel [VARIANT ...]        repack those packages as wheels, and print the path of an index for pip and uv
  exec CMD ...               run a command in the installed environment

On Linux, `build` and `wheel` take `--platform win-64` or `--platform linux-aarch64`, for the cpu variant.
Needs conda, mamba or micromamba on PATH. Work is kept in APEX_BUILD_HOME, by default in the user's cache folder.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from driver import OLDEST_DRIVER, runnable_variants

CHECKOUT = Path(__file__).resolve().parent.parent
WINDOWS = sys.platform == "win32"
PLATFORMS = {"Linux x86_64": "linux-64", "Linux aarch64": "linux-aarch64", "Windows AMD64": "win-64"}

TOOLS = ["conda-build=26.3", "python=3.12", "ccache"]
COMPANIONS = ["pytest", "hypothesis", "matplotlib-base"]  # what the tests and benchmarks import

RECIPE_FILES = ["recipe/meta.yaml", "recipe/conda_build_config.yaml", "recipe/driver.py"]
PYTHON_FILES = [*RECIPE_FILES, "apex", "setup.py", "LICENSE"]
NATIVE_FILES = [*RECIPE_FILES, "recipe/build.sh", "recipe/bld.bat", "csrc"]
TEST_FILES = ["benchmarks", "csrc", "examples", "pyproject.toml", "tests"]  # as in meta.yaml


class Failure(Exception):
    """Ends the program with this message."""


def say(message: str) -> None:
    print(f"run.py: {message}", file=sys.stderr, flush=True)


def files_in(root: Path, names: Iterable[str]) -> list[Path]:
    """The files that `names` are or hold, relative to `root`, less caches and editors' hidden files."""
    found = {path.relative_to(root) for name in names for path in [root / name, *(root / name).rglob("*")]}
    wanted = (path for path in found if not any(part.startswith((".", "__pycache__")) for part in path.parts))
    return sorted(path for path in wanted if (root / path).is_file())


def digest(root: Path, names: Iterable[str]) -> str:
    total = hashlib.sha256()
    for path in files_in(root, names):
        total.update(os.fsencode(path) + hashlib.sha256((root / path).read_bytes()).digest())
    return total.hexdigest()


def copy_from_checkout(names: Iterable[str], target: Path) -> None:
    for path in files_in(CHECKOUT, names):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / path, target / path)


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


class Stamp:
    """Remembers the inputs that something was last made from."""

    def __init__(self, path: Path, inputs: str) -> None:
        self.path, self.inputs = path, inputs

    def is_current(self) -> bool:
        return self.path.exists() and self.path.read_text() == self.inputs

    def save(self) -> None:
        self.path.write_text(self.inputs)


def find_home() -> Path:
    cache = os.environ.get("LOCALAPPDATA" if WINDOWS else "XDG_CACHE_HOME") or Path.home() / ".cache"
    home = Path(os.environ.get("APEX_BUILD_HOME") or Path(cache, "apex-build")).expanduser().resolve()
    if CHECKOUT in (home, *home.parents):
        raise Failure(f"{home} is inside the checkout, which conda-build copies whole; set APEX_BUILD_HOME elsewhere")
    return home


def plain_folder_for(home: Path) -> Path:
    """`home`, or a stand-in if it has spaces or other characters that conda's compiler scripts would garble."""
    if re.fullmatch(r"[\w.:/\\-]+", str(home), re.ASCII):
        return home
    parent = Path(os.environ.get("SYSTEMDRIVE", "C:") + "\\" if WINDOWS else "/var/tmp")
    folder = parent / f"apex-build-{hashlib.sha256(os.fsencode(home)).hexdigest()[:8]}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if sys.platform != "win32" and folder.lstat().st_uid != os.getuid():
        raise Failure(f"{folder} belongs to another user; set APEX_BUILD_HOME to a path of plain letters and digits")
    return folder


def activated(prefix: Path) -> dict[str, str]:
    """This process's variables, with the conda environment `prefix` in front."""
    folders = [prefix, prefix / "Library/bin", prefix / "Scripts"] if WINDOWS else [prefix / "bin"]
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    variables = {**os.environ, "PATH": path, "CONDA_PREFIX": str(prefix), "PYTHONNOUSERSITE": "1"}
    variables.pop("PYTHONHOME", None)
    return variables


def isolated(prefix: Path) -> dict[str, str]:
    """As `activated`, less what could put another apex in place of the installed one."""
    return {
        name: value for name, value in activated(prefix).items() if name not in ("PYTHONPATH", "APEX_NATIVE_LIBRARY")
    }


def python_in(prefix: Path) -> Path:
    return prefix / ("python.exe" if WINDOWS else "bin/python")


class Workspace:
    def __init__(self) -> None:
        machine = f"{platform.system()} {platform.machine()}"
        if machine not in PLATFORMS:
            raise Failure(f"the recipe is for {', '.join(PLATFORMS)}, not {machine}; use `pip install .` here")
        self.platform = PLATFORMS[machine]
        self.home = find_home()
        self.home.mkdir(parents=True, exist_ok=True)
        self.channel = self.home / "channel"
        self.index = self.home / "wheels"
        self.environment = self.home / "env"
        self.plain = plain_folder_for(self.home)
        self.tools = self.plain / "tools"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes other runs wait. The system releases the lock if this one dies."""
        with open(self.home / "lock", "w") as file:
            if sys.platform == "win32":
                import msvcrt

                while True:
                    with contextlib.suppress(OSError):  # each try waits for ten seconds
                        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                        break
            else:
                import fcntl

                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    say(f"waiting for another run in {self.home}")
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def step(self, title: str, command: list[str | Path], variables: dict[str, str] | None = None) -> list[str]:
        """Runs a command and returns its lines. They go to a log, whose end is shown if it fails."""
        log = self.home / "logs" / f"{'-'.join(re.findall(r'[a-z0-9]+', title.lower()))}.log"
        log.parent.mkdir(exist_ok=True)
        say(f"{title} (log: {log})")
        with open(log, "wb") as file:
            done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
        # conda-build's own traceback would push a compiler's message out of the tail.
        notable = [line for line in lines if re.search(r": (fatal )?(error|warning)\b|^ptxas (warning|error)", line)]
        for line in notable[:20] + (lines[-30:] if done.returncode else []):
            print(f"  {line[:300]}", file=sys.stderr)
        if done.returncode:
            raise Failure(f"{title} failed; the whole log is {log}")
        return lines

    def make_tools(self) -> None:
        stamp = Stamp(self.tools / "apex-stamp", " ".join(TOOLS))
        if stamp.is_current():
            return
        manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if manager is None:
            raise Failure(
                "found no conda, mamba or micromamba on PATH; install Miniforge (https://conda-forge.org/download/), "
                "open a new terminal, and run this again"
            )
        remove(self.tools)
        options = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", str(self.tools)]
        self.step("installing the build tools", [manager, "create", *options, *TOOLS])
        stamp.save()

    def conda(self, title: str, *arguments: str | Path, **variables: str) -> list[str]:
        self.make_tools()
        # An environment that the user has activated belongs to another conda.
        inherited = isolated(self.tools).items()
        ours = {name: value for name, value in inherited if not re.match(r"_?CONDA_(PREFIX|SHLVL|DEFAULT_ENV)", name)}
        ours.update(variables, PYTHONUTF8="1")
        return self.step(title, [python_in(self.tools), "-m", "conda", *arguments], ours)

    def packages(self, name: str, target: str | None = None) -> list[Path]:
        """The channel's files for a variant, or for "python", the Python layer."""
        native = f"{target or self.platform}/apex-*-{name}_*.conda"
        return sorted(self.channel.glob("noarch/apex-python-*.conda" if name == "python" else native))

    def build(self, variants: list[str], target: str | None = None) -> None:
        python, native = digest(CHECKOUT, PYTHON_FILES), digest(CHECKOUT, NATIVE_FILES)
        stamps = {
            (name, subdir): Stamp(self.home / f"{name}-{subdir}.stamp", native)
            for name in OLDEST_DRIVER
            for subdir in PLATFORMS.values()
        }
        stamps["python", self.platform] = Stamp(self.home / "python.stamp", python)
        stale = [key for key, stamp in stamps.items() if not (stamp.is_current() and self.packages(*key))]
        wanted = [("python", self.platform), *((name, target or self.platform) for name in variants)]

        # Every stale package goes, wanted or not: the solver would pair an old library with the new Python layer.
        outdated = [package for key in stale for package in self.packages(*key)]
        for key in stale:
            stamps[key].path.unlink(missing_ok=True)
        for package in outdated:
            package.unlink()
        needed = [key for key in dict.fromkeys(wanted) if key in stale]
        rebuilt = dict.fromkeys(subdir for _, subdir in needed)
        if {package.parent.name for package in outdated} - {"noarch", *rebuilt}:
            self.conda("indexing the channel", "index", self.channel)
        for subdir in rebuilt:
            names = [name for name, place in needed if place == subdir]
            self.run_recipe([name for name in names if name != "python"], subdir)
            for name in names:
                stamps[name, subdir].save()

    def run_recipe(self, variants: list[str], target: str) -> None:
        """For this machine's own platform, the recipe also builds the Python layer."""
        source, root = self.plain / "source", self.plain / "build"
        remove(source)
        remove(root)
        copy_from_checkout([*PYTHON_FILES, *NATIVE_FILES, *TEST_FILES], source)
        self.channel.mkdir(exist_ok=True)
        cross = target != self.platform
        self.conda(
            f"building {', '.join(variants) or 'the Python layer'}" + (f" for {target}" if cross else ""),
            *("build", source / "recipe", "--override-channels", "--channel", "conda-forge"),
            *("--output-folder", self.channel, "--no-test", "--no-anaconda-upload", "--package-format", "2"),
            # The same paths every time, so that ccache compiles only the files that changed.
            *("--croot", root, "--no-build-id"),
            *(("--variants", f"{{target_platform: {target}}}") if cross else ()),
            APEX_VARIANTS=" ".join(variants),
            CMAKE_CXX_COMPILER_LAUNCHER="ccache",
            CMAKE_CUDA_COMPILER_LAUNCHER="ccache",
            CCACHE_DIR=str(self.plain / "ccache"),
            CONDA_OVERRIDE_CUDA="13.0",  # compiling needs no driver, but a CUDA libtorch asks for one
        )

    def repack(self, variants: list[str]) -> None:
        """Makes wheels of the channel's packages for these variants, on every platform, or else of them all."""
        self.make_tools()
        command: list[str | Path] = [python_in(self.tools), CHECKOUT / "recipe/wheels.py", self.channel, self.index]
        self.step("repacking as wheels", [*command, *variants], {**isolated(self.tools), "PYTHONUTF8": "1"})

    def newest_torch(self, variant: str) -> str:
        """A spec for it. Left to itself, the solver takes the newest Python and whichever torch that has."""
        builds = "cpu_*" if variant == "cpu" else f"{variant[:6]}*"  # as in meta.yaml
        search = ["search", "--override-channels", "--channel", "conda-forge", f"pytorch=*={builds}"]
        rows = [line.split() for line in self.conda("looking up pytorch", *search) if line.startswith("pytorch ")]
        return f"pytorch>={rows[-1][1]}"

    def install(self) -> None:
        """Brings the environment up to date with the checkout, on the best variant that this machine can run."""
        variant = runnable_variants()[-1]
        with self.locked():
            self.build([variant])
            specs = [f"apex=*={variant}_*", "apex-python"]
            packages = [
                str(path.relative_to(self.channel)) for path in self.packages("python") + self.packages(variant)
            ]
            created = Stamp(self.environment / "apex-created", f"{specs} {COMPANIONS} {digest(CHECKOUT, RECIPE_FILES)}")
            filled = Stamp(self.environment / "apex-filled", digest(self.channel, packages))
            channels = ["--override-channels", "--channel", self.channel.as_uri(), "--channel", "conda-forge"]
            options = ["--yes", "--quiet", "--prefix", str(self.environment), *channels]
            if not created.is_current():
                remove(self.environment)
                others = [self.newest_torch(variant), *COMPANIONS]
                self.conda(f"installing {variant} with pytorch", "create", *options, *specs, *others)
            elif not filled.is_current():
                # Not `--force-reinstall`, which links the old package of the same name from conda's cache again.
                created.path.unlink()
                removal = ["--force", "--offline", "--yes", "--quiet", "--prefix", str(self.environment)]
                self.conda("removing the old packages", "remove", *removal, "apex", "apex-python")
                self.conda(f"reinstalling {variant}", "install", *options, *specs)
            created.save()
            filled.save()


def build(arguments: list[str], command: str = "build") -> int:
    parser = argparse.ArgumentParser(prog=f"run.py {command}")
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=f"any of {', '.join(OLDEST_DRIVER)}")
    parser.add_argument("--platform", choices=PLATFORMS.values(), help="by default, this machine's")
    options = parser.parse_intermixed_args(arguments)
    for variant in options.variants:
        if variant not in OLDEST_DRIVER:
            raise Failure(f"there is no variant {variant!r}; choose from {', '.join(OLDEST_DRIVER)}")
    workspace = Workspace()
    cross = options.platform not in (None, workspace.platform)
    variants = options.variants or (["cpu"] if cross else runnable_variants())
    for variant in variants if cross else ():
        if WINDOWS or variant != "cpu":
            raise Failure(
                f"{variant} for {options.platform} cannot be built on {workspace.platform}: only Linux cross-compiles, "
                f"and only cpu; run this on a {options.platform} machine"
            )
    with workspace.locked():
        workspace.build(variants, options.platform)
        if command == "wheel":
            workspace.repack(options.variants)
    print(workspace.index if command == "wheel" else workspace.channel)
    return 0


def wheel(arguments: list[str]) -> int:
    return build(arguments, "wheel")


def execute(command: list[str]) -> int:
    if not command:
        raise Failure("exec needs a command, such as `exec python -m apex`")
    workspace = Workspace()
    workspace.install()
    variables = activated(workspace.environment)
    program = shutil.which(command[0], path=variables["PATH"])
    if program is None:
        raise Failure(f"there is no program {command[0]!r} in {workspace.environment} or on PATH")
    return subprocess.run([program, *command[1:]], env=variables).returncode


def test(arguments: list[str]) -> int:
    workspace = Workspace()
    workspace.install()
    # In the checkout, `import apex` would find the source and not the installed package.
    with tempfile.TemporaryDirectory(prefix="apex-tests-") as folder:
        copy_from_checkout(TEST_FILES, Path(folder))
        command = [str(python_in(workspace.environment)), "-m", "pytest", *arguments]
        return subprocess.run(command, cwd=folder, env=isolated(workspace.environment)).returncode


def demo(arguments: list[str]) -> int:
    examples = CHECKOUT / "examples"
    # Reading the text needs no torch, so a bad file is reported before minutes of building. A pipe reads only once.
    if arguments and not arguments[0].startswith("-") and not Path(arguments[0]).is_fifo():
        checked = subprocess.run([sys.executable, str(examples / "corpus.py"), arguments[0]], stdout=subprocess.DEVNULL)
        if checked.returncode:
            return checked.returncode
    workspace = Workspace()
    workspace.install()
    command = [str(python_in(workspace.environment)), str(examples / "train_gpt.py"), *arguments]
    return subprocess.run(command, env=isolated(workspace.environment)).returncode


def main(arguments: list[str]) -> int:
    commands = {"demo": demo, "test": test, "build": build, "wheel": wheel, "exec": execute}
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if not arguments or arguments[0] not in commands:
        print(__doc__, file=sys.stderr)
        say(f"there is no command {arguments[0]!r}" if arguments else "name a command")
        return 2
    try:
        status = commands[arguments[0]](arguments[1:])
    except (Failure, OSError) as failure:
        say(str(failure))
        return 1
    except KeyboardInterrupt:
        return 130
    return 128 - status if status < 0 else status  # a signal, as a shell reports it


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
