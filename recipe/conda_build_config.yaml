# Block lists only: boa's conda-build drops flow lists.
c_stdlib:
  - sysroot  # [linux]
  - vs       # [win]
c_stdlib_version:  # [linux]
  - "2.28"         # [linux]
cxx_compiler:
  - gxx     # [linux]
  - vs2022  # [win]
cxx_compiler_version:  # [linux]
  - "14"               # [linux]
cuda_compiler:
  - cuda-nvcc
# For the win-64 package that is built on Linux.
mingw:
  - "14.3.*"

# The oldest supported version: what is built on its stable ABI runs on every later one.
libtorch:
  - "2.10.*"

# The start of apex's build string.
apex_variant:
  - cpu
  - cuda129
  - cuda130
cuda_compiler_version:
  - None
  - "12.9"
  - "13.0"
# Kernels take 32 KB of arguments, which drivers allow from CUDA 12.1.
oldest_driver:
  - None
  - "12.1"
  - "13.0"

zip_keys:
  - - apex_variant
    - cuda_compiler_version
    - oldest_driver
