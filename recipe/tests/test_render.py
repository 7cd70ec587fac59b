"""What the recipe would build, on every platform."""

import re

import pytest
import yaml
from conda.models.match_spec import MatchSpec

import driver

VARIANTS = ["cpu", "cuda129", "cuda130"]


@pytest.fixture(scope="module", params=["linux-64", "linux-aarch64", "win-64"])
def platform(request):
    return request.param


@pytest.fixture(scope="module")
def outputs(render, platform):
    return render(platform)


def specs(output, section):
    return {spec.name: spec for spec in map(MatchSpec, output.get_value(f"requirements/{section}"))}


def admits(spec, version, build="any"):
    return spec.match({"name": spec.name, "version": version, "build": build, "build_number": 0})


def test_a_new_driver_admits_every_variant_and_the_solver_prefers_the_newest(outputs, platform):
    assert set(outputs) == {"apex-python", *VARIANTS}
    numbers = [outputs[variant].build_number() for variant in VARIANTS]
    assert numbers == sorted(set(numbers))
    assert {outputs[variant].config.host_subdir for variant in VARIANTS} == {platform}


@pytest.mark.parametrize(("declared", "variants"), [("", ["cpu"]), ("12.4", ["cpu", "cuda129"])])
def test_the_driver_decides_what_is_built(render, declared, variants):
    assert set(render("linux-64", driver=declared)) == {"apex-python", *variants}


@pytest.mark.parametrize("variant", VARIANTS)
def test_compilers_are_pinned(outputs, platform, variant):
    build = specs(outputs[variant], "build")
    if platform == "win-64":
        assert "vs2022_win-64" in build
    else:
        assert str(build[f"gxx_{platform}"].version).startswith("14")
        assert str(build[f"sysroot_{platform}"].version).startswith("2.28")
    nvcc = build.get(f"cuda-nvcc_{platform}")
    assert (nvcc and str(nvcc.version)[:4]) == {"cpu": None, "cuda129": "12.9", "cuda130": "13.0"}[variant]
    script = outputs[variant].get_rendered_output("apex")["script"]
    assert script == ("bld.bat" if platform == "win-64" else "build.sh")


@pytest.mark.parametrize(("target", "compiler"), [("win-64", "gxx_impl"), ("linux-aarch64", "gxx")])
def test_a_cross_build_makes_the_cpu_library_with_no_package_of_torch_for_its_target(render, target, compiler):
    [(name, output)] = render("linux-64", target).items()
    assert (name, output.config.host_subdir) == ("cpu", target)
    assert str(specs(output, "build")[f"{compiler}_{target}"].version).startswith("14")
    assert "libtorch" not in specs(output, "host")
    assert output.get_rendered_output("apex")["script"] == "build.sh"
    assert specs(output, "run") == specs(render(target)["cpu"], "run")


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_builds_on_the_oldest_torch_and_runs_on_any_later_one_of_its_cuda_major(outputs, variant):
    libtorch, pytorch = specs(outputs[variant], "host")["libtorch"], specs(outputs[variant], "run")["pytorch"]
    served = {"cpu": ["cpu"], "cuda129": ["cuda126", "cuda128", "cuda129"], "cuda130": ["cuda130", "cuda134"]}
    for other in (build for builds in served.values() for build in builds):
        assert admits(libtorch, "2.10.0", f"{other}_mkl_h0_0") == (other in served[variant])
        assert admits(pytorch, "2.14.1", f"{other}_mkl_py313_h0_0") == (other in served[variant])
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


def test_every_library_asks_for_the_python_layer_that_is_built_with_it(outputs):
    layer = outputs["apex-python"]
    for variant in VARIANTS:
        assert admits(specs(outputs[variant], "run")["apex-python"], layer.version(), layer.build_id())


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
