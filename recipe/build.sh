#!/usr/bin/env bash
# shellcheck disable=SC2154  # conda_build_config.yaml sets apex_variant and oldest_driver
set -euo pipefail

# conda-build also runs this file for the recipe as a whole, which has nothing to compile.
[[ "${PKG_NAME}" == apex ]] || exit 0

# Only the pinned toolchain counts, whatever else the builder has installed.
unset CUDA_HOME CUDA_PATH CUDACXX CUDAHOSTCXX CUDAARCHS NVCC_APPEND_FLAGS
options=(-DAPEX_VARIANT="${apex_variant}" -DCMAKE_CXX_COMPILER="${CXX}")
if [[ "${apex_variant}" != cpu ]]; then
  options+=(
    -DAPEX_OLDEST_DRIVER="${oldest_driver}"
    -DCMAKE_CUDA_COMPILER="${BUILD_PREFIX}/bin/nvcc"
    -DCMAKE_CUDA_HOST_COMPILER="${CXX}"
  )
fi

# shellcheck disable=SC2086  # CMAKE_ARGS holds several words
cmake -S csrc -B native -G Ninja ${CMAKE_ARGS} "${options[@]}" \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="${PREFIX}" -DCMAKE_PREFIX_PATH="${PREFIX}"
cmake --build native --parallel "${CPU_COUNT}"
cmake --install native --strip

# apex compares the library with its checksum before loading it, so the run path is set here and not by conda-build.
cd "${PREFIX}/lib"
patchelf --force-rpath --set-rpath "\$ORIGIN" libapex.so
cmake -E sha256sum libapex.so >libapex.so.sha256
