{% set version = "1.1.0" %}
{% set build = 0 %}

# APEX_VARIANTS lists the variants to build. By default they are those that this machine's driver can run.
{% set runnable = load_setup_py_data(setup_file="driver.py", from_recipe_dir=True).get("variants", ["cpu"]) %}
{% set wanted = environ.get("APEX_VARIANTS", runnable | join(" ")).split() %}

# A cross build makes the cpu variant alone, and leaves the Python layer to a build for the builder's own platform.
{% set cross = build_platform != target_platform %}
{% set wanted = ["cpu"] if cross else wanted %}

# The library has its own CUDA runtime, so it serves every torch of the same major version: cuda13* for cuda130.
{% set torch_builds = "cpu_*" if apex_variant == "cpu" else (apex_variant | string)[:6] ~ "*" %}

package:
  name: apex-split
  version: {{ version }}

source:
  path: ..

build:
  number: {{ build }}
  # With no variant wanted, one pass remains to build the Python layer.
  skip: {{ apex_variant not in (wanted or ["cpu"]) }}

outputs:
  # The Python layer, the same for every platform, variant and Python.
  - name: apex-python
    build:
      skip: {{ cross }}
      noarch: python
      number: {{ build }}
      string: py_{{ build }}
      script: python -m pip install . --no-deps --no-build-isolation -vv
    requirements:
      host:
        - python >=3.10
        - pip
        - setuptools >=64
      run:
        - python >=3.10
        - pytorch >=2.10
      run_constrained:
        - nvidia-apex <0.0a0

  # The native library. It links to no Python, so it lives outside site-packages.
  - name: apex
    script: build.sh  # [build_platform != "win-64"]
    script: bld.bat   # [build_platform == "win-64"]
    build:
      skip: {{ apex_variant not in wanted }}
      # The solver takes the highest number that the driver allows: 0 for cpu, then 12900 and 13000.
      number: {{ build + 100 * (apex_variant | replace("cuda", "") | int) }}
      string: {{ apex_variant }}_h{{ PKG_HASH }}_{{ build }}
      script_env:
        {% for name in ["CMAKE_CXX_COMPILER_LAUNCHER", "CMAKE_CUDA_COMPILER_LAUNCHER", "CCACHE_DIR"] if name in environ %}
        - {{ name }}
        {% endfor %}
      ignore_run_exports_from:
        # It would pin the package to one minor version of torch.
        - libtorch
        # They would pin it to the toolkit's minor version or a later one.
        - {{ compiler("cuda") }}  # [cuda_compiler_version != "None"]
        - cuda-cudart-static      # [cuda_compiler_version != "None"]
      # The library finds its neighbours by a relative path, and must still match its checksum once installed.
      binary_relocation: false
      detect_binary_files_with_prefix: false
      missing_dso_whitelist:
        - "*torch_cpu.*"
        - "*torch_cuda.*"
        - "*KERNEL32.dll"  # [win]
    requirements:
      build:
        {% if cross and target_platform == "win-64" %}
        - gxx_impl_win-64 {{ mingw }}
        {% else %}
        - {{ stdlib("c") }}
        - {{ compiler("cxx") }}
        {% endif %}
        - {{ compiler("cuda") }}  # [cuda_compiler_version != "None"]
        - cmake >=3.26
        - ninja
        - patchelf  # [linux]
        - libtorch {{ libtorch }} {{ torch_builds }}  # [build_platform != target_platform]
      host:
        - libtorch {{ libtorch }} {{ torch_builds }}  # [build_platform == target_platform]
        - ucrt                                        # [win]
        - cuda-version {{ cuda_compiler_version }}  # [cuda_compiler_version != "None"]
        - cuda-cudart-static                        # [cuda_compiler_version != "None"]
      run:
        - apex-python {{ version }} py_{{ build }}
        - pytorch >=2.10 {{ torch_builds }}
        - ucrt  # [win]
        - __cuda >={{ oldest_driver }}  # [cuda_compiler_version != "None"]
      run_constrained:
        - nvidia-apex <0.0a0
    test:
      source_files:
        - benchmarks
        - csrc
        - examples
        - pyproject.toml
        - tests
      requires:
        # The oldest that the package supports. `run.py test` takes the newest.
        - python 3.10.*  # [apex_variant == "cpu"]
        - pytorch {{ libtorch }}
        - hypothesis
        - pytest
      commands:
        - python -m apex
        - python -c "from apex import _native; assert _native.load().variant == '{{ apex_variant }}'"
        - python -m pytest

about:
  license: BSD-3-Clause
  license_file: LICENSE
  summary: Fused optimizers, fused kernels and mixed precision for PyTorch
  description: |
    A drop-in replacement for NVIDIA's apex that installs without a compiler.
    It is independent of NVIDIA.
