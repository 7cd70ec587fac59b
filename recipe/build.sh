#!/usr/bin/env bash
# shellcheck disable=SC2154  # conda-build sets the platforms, and conda_build_config.yaml apex_variant and oldest_driver
set -euo pipefail

# conda-build also runs this file for the recipe as a whole, which has nothing to compile.
[[ "${PKG_NAME}" == apex ]] || exit 0

# Only the pinned toolchain counts, whatever else the builder has installed.
unset CUDA_HOME CUDA_PATH CUDACXX CUDAHOSTCXX CUDAARCHS NVCC_APPEND_FLAGS
root=${PREFIX} library=lib/libapex.so
if [[ "${target_platform}" == win-64 ]]; then
  unset CPPFLAGS CXXFLAGS LDFLAGS
  CXX=${BUILD_PREFIX}/bin/x86_64-w64-mingw32-g++ CMAKE_ARGS=-DCMAKE_SYSTEM_NAME=Windows
  root=${PREFIX}/Library library=bin/apex.dll
fi

options=(-DAPEX_VARIANT="${apex_variant}" -DCMAKE_CXX_COMPILER="${CXX}")
if [[ "${target_platform}" != "${build_platform}" ]]; then
  # Of the builder's own headers, torch's alone suit another platform.
  mkdir headers
  ln -s "${BUILD_PREFIX}/include/torch" headers/torch
  options+=(-DTORCH_INCLUDE_DIR="${PWD}/headers")
fi
if [[ "${apex_variant}" != cpu ]]; then
  options+=(
    -DAPEX_OLDEST_DRIVER="${oldest_driver}"
    -DCMAKE_CUDA_COMPILER="${BUILD_PREFIX}/bin/nvcc"
    -DCMAKE_CUDA_HOST_COMPILER="${CXX}"
  )
fi

# shellcheck disable=SC2086  # CMAKE_ARGS holds several words
cmake -S csrc -B native -G Ninja ${CMAKE_ARGS} "${options[@]}" \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="${root}" -DCMAKE_PREFIX_PATH="${root}"
cmake --build native --parallel "${CPU_COUNT}"
cmake --install native --strip

# apex compares the library with its checksum before loading it, so the run path is set here and not by conda-build.
cd "${root}/${library%/*}"
library=${library#*/}
[[ "${target_platform}" == win-64 ]] || patchelf --force-rpath --set-rpath "\$ORIGIN" "${library}"
cmake -E sha256sum "${library}" >"${library}.sha256"
