@echo on
setlocal

rem conda-build also runs this file for the recipe as a whole, which has nothing to compile.
if not "%PKG_NAME%"=="apex" exit /b 0

rem Only the pinned toolchain counts, whatever else the builder has installed.
for %%V in (CUDA_HOME CUDA_PATH CUDACXX CUDAHOSTCXX CUDAARCHS NVCC_APPEND_FLAGS) do set "%%V="

rem CMake reads a backslash as an escape.
set "HOST_ROOT=%LIBRARY_PREFIX:\=/%"
set "NVCC=%BUILD_PREFIX:\=/%/Library/bin/nvcc.exe"

set "CUDA_OPTIONS="
if not "%apex_variant%"=="cpu" set CUDA_OPTIONS="-DAPEX_OLDEST_DRIVER=%oldest_driver%" "-DCMAKE_CUDA_COMPILER=%NVCC%"

cmake -S csrc -B native -G Ninja "-DAPEX_VARIANT=%apex_variant%" -DCMAKE_CXX_COMPILER=cl %CUDA_OPTIONS% ^
  -DCMAKE_BUILD_TYPE=Release "-DCMAKE_INSTALL_PREFIX=%HOST_ROOT%" "-DCMAKE_PREFIX_PATH=%HOST_ROOT%"
if errorlevel 1 exit /b 1

cmake --build native --parallel %CPU_COUNT%
if errorlevel 1 exit /b 1

cmake --install native
if errorlevel 1 exit /b 1

rem apex compares the library with its checksum before loading it.
cd /d "%LIBRARY_BIN%"
cmake -E sha256sum apex.dll >apex.dll.sha256
if errorlevel 1 exit /b 1
