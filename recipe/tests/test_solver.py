"""What conda picks, from the rendered recipe and a mock of conda-forge that has the real build strings."""

import json
import sys

import pytest

# By platform and version of torch.
TORCH_BUILDS = {
    "linux-64": {"2.10.0": ["cpu", "cuda129", "cuda130"], "2.14.1": ["cpu", "cuda129", "cuda134"]},
    "win-64": {"2.10.0": ["cpu", "cuda128", "cuda130"], "2.14.1": ["cpu", "cuda128", "cuda134"]},
}
OTHERS = {"python": "3.12.0", "ucrt": "10.0"}


def record(name, version, build="0", number=0, depends=(), constrains=()):
    fields = {"name": name, "version": version, "build": build, "build_number": number}
    return {**fields, "depends": list(depends), "constrains": list(constrains)}


def conda_forge(platform):
    yield from (record(name, version) for name, version in OTHERS.items())
    for version in ("12.8", "12.9", "13.0", "13.4"):
        yield record("cuda-version", version, constrains=[f"__cuda >={version[:2]}"])
    for version, builds in TORCH_BUILDS[platform].items():
        for number, build in enumerate(builds, 1):
            major, minor = build[4:6], build[6:]
            cuda = ["__cuda", f"cuda-version >={major}.{minor},<{int(major) + 1}"] if major else []
            library = f"{build}_mkl_h1234567_{number}00"
            yield record("libtorch", version, library, 100 * number, cuda)
            needs = ["python", f"libtorch {version} {library}", *cuda]
            yield record("pytorch", version, f"{build}_mkl_py312_h1234567_{number}00", 100 * number, needs)


@pytest.fixture(scope="module", params=TORCH_BUILDS)
def platform(request):
    return request.param


@pytest.fixture(scope="module")
def solve(render, platform, call, tmp_path_factory):
    channel = tmp_path_factory.mktemp("channel")
    ours = (
        record(each.name(), each.version(), each.build_id(), each.build_number(), each.get_value("requirements/run"))
        for each in render(platform).values()
    )
    for subdir, records in {platform: [*ours, *conda_forge(platform)], "noarch": []}.items():
        packages = {"{name}-{version}-{build}.conda".format(**each): {**each, "subdir": subdir} for each in records}
        (channel / subdir).mkdir()
        (channel / subdir / "repodata.json").write_text(json.dumps({"packages": {}, "packages.conda": packages}))

    def solve(driver, *specs):
        """By name, the version and the start of the build string."""
        command = [sys.executable, "-m", "conda", "create", "--dry-run", "--json", "-p", channel / "env"]
        machine = {"CONDA_SUBDIR": platform, "CONDA_OVERRIDE_CUDA": driver, "CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY": "0"}
        plan = json.loads(call(*command, "--override-channels", "-c", channel, *specs, **machine).stdout)
        return {each["name"]: (each["version"], each["build_string"].split("_")[0]) for each in plan["actions"]["LINK"]}

    return solve


@pytest.mark.parametrize(
    ("driver", "specs", "variant", "version", "torch_build"),
    [
        ("13.0", ["apex"], "cuda130", "2.14.1", "cuda134"),
        ("13.4", ["pytorch=2.14", "apex"], "cuda130", "2.14.1", "cuda134"),
        ("13.0", ["apex", "pytorch=2.10"], "cuda130", "2.10.0", "cuda130"),
        ("13.0", ["apex=*=cuda129*"], "cuda129", "2.14.1", "cuda12"),
        ("12.4", ["apex"], "cuda129", "2.14.1", "cuda12"),
        ("", ["apex"], "cpu", "2.14.1", "cpu"),
    ],
)
def test_it_gets_the_newest_torch_of_its_cuda(solve, driver, specs, variant, version, torch_build):
    chosen = solve(driver, *specs)
    assert chosen["apex"][1] == variant
    assert chosen["pytorch"][0] == version
    assert chosen["pytorch"][1].startswith(torch_build)


@pytest.mark.parametrize("variant", ["cpu", "cuda129", "cuda130"])
def test_the_libtorch_that_it_builds_against_exists(solve, render, platform, variant):
    host = render(platform)[variant].get_value("requirements/host")
    version, build = solve("13.0", *(spec for spec in host if not spec.startswith("cuda-cudart")))["libtorch"]
    assert (version, build[:6]) == ("2.10.0", variant[:6])
