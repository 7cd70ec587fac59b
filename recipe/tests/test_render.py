"""What the recipe would build, Windows included."""

import re

import pytest
import yaml
from conda.models.match_spec import MatchSpec
from conda_build import api

import driver

VARIANTS = ["cpu", "cuda129", "cuda130"]


def render(checkout, platform, **variables):
    """The outputs, by name or, for apex's, by variant."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("APEX_VARIANTS", raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        rendered = api.render(
            str(checkout / "recipe"), platform=platform, arch="64", finalize=False, bypass_env_check=True
        )
    outputs = [output for output, _, _ in rendered]
    return {each.build_id().partition("_")[0] if each.name() == "apex" else each.name(): each for each in outputs}


@pytest.fixture(scope="module", params=["linux", "win"])
def platform(request):
    return request.param


@pytest.fixture(scope="module")
def outputs(checkout, platform):
    return render(checkout, platform, CONDA_OVERRIDE_CUDA="13.0")


def specs(output, section):
    return {spec.name: spec for spec in map(MatchSpec, output.get_value(f"requirements/{section}"))}


def admits(spec, version, build="any"):
    return spec.match({"name": spec.name, "version": version, "build": build, "build_number": 0})


def test_a_new_driver_admits_every_variant_and_the_solver_prefers_the_newest(outputs, platform):
    assert set(outputs) == {"apex-python", *VARIANTS}
    numbers = [outputs[variant].build_number() for variant in VARIANTS]
    assert numbers == sorted(set(numbers))
    assert {outputs[variant].config.host_subdir for variant in VARIANTS} == {f"{platform}-64"}


@pytest.mark.parametrize(("declared", "variants"), [("", ["cpu"]), ("12.4", ["cpu", "cuda129"])])
def test_the_driver_decides_what_is_built(checkout, declared, variants):
    assert set(render(checkout, "linux", CONDA_OVERRIDE_CUDA=declared)) == {"apex-python", *variants}


@pytest.mark.parametrize("variant", VARIANTS)
def test_compilers_are_pinned(outputs, platform, variant):
    build = specs(outputs[variant], "build")
    if platform == "win":
        assert "vs2022_win-64" in build
    else:
        assert str(build["gxx_linux-64"].version).startswith("14")
        assert str(build["sysroot_linux-64"].version).startswith("2.28")
    nvcc = build.get(f"cuda-nvcc_{platform}-64")
    assert (nvcc and str(nvcc.version)[:4]) == {"cpu": None, "cuda129": "12.9", "cuda130": "13.0"}[variant]
    script = outputs[variant].get_rendered_output("apex")["script"]
    assert script == {"linux": "build.sh", "win": "bld.bat"}[platform]


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_builds_on_the_oldest_torch_and_runs_on_any_later_one_of_its_variant(outputs, variant):
    libtorch, pytorch = specs(outputs[variant], "host")["libtorch"], specs(outputs[variant], "run")["pytorch"]
    for other in VARIANTS:
        assert admits(libtorch, "2.10.0", f"{other}_mkl_h0_0") == (other == variant)
        assert admits(pytorch, "2.14.1", f"{other}_mkl_py313_h0_0") == (other == variant)
    assert not admits(libtorch, "2.11.0", f"{variant}_mkl_h0_0")
    assert not admits(pytorch, "2.9.1", f"{variant}_mkl_py313_h0_0")
    assert "libtorch" in outputs[variant].get_value("build/ignore_run_exports_from")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_package_asks_for_the_driver_that_run_py_assumes(outputs, variant):
    needed = specs(outputs[variant], "run").get("__cuda")
    oldest = ".".join(map(str, driver.OLDEST_DRIVER[variant]))
    assert (needed and str(needed.version)) == (None if variant == "cpu" else f">={oldest}")


def test_every_output_conflicts_with_upstreams_package(outputs):
    for output in outputs.values():
        assert not admits(specs(output, "run_constrained")["nvidia-apex"], "0.1")


def test_the_version_is_the_same_everywhere(checkout, outputs):
    [python] = re.findall(r'__version__ = "(.+)"', (checkout / "apex/__init__.py").read_text())
    [native] = re.findall(r"version=(\S+)", (checkout / "csrc/bindings/library.cpp").read_text())
    assert {python, native, *(output.version() for output in outputs.values())} == {python}


def test_run_py_gives_the_tests_what_the_recipe_does(outputs):
    import run

    assert outputs["cpu"].get_value("test/source_files") == run.TEST_FILES
    assert {MatchSpec(spec).name for spec in outputs["cpu"].get_value("test/requires")} <= {
        "python",
        "pytorch",
        *run.COMPANIONS,
    }


def test_the_workflow_builds_all_six(checkout):
    workflow = yaml.safe_load((checkout / ".github/workflows/packages.yml").read_text())
    matrix = workflow["jobs"]["build"]["strategy"]["matrix"]
    assert matrix["variant"] == VARIANTS
    assert [runner.partition("-")[0] for runner in matrix["runner"]] == ["ubuntu", "windows"]
