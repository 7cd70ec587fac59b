# The native library. The conda recipe runs this, with pinned compilers and libtorch.
cmake_minimum_required(VERSION 3.26)
project(apex LANGUAGES CXX)

set(APEX_VARIANT cpu CACHE STRING "cpu, or cuda followed by the toolkit's version, such as cuda130")
set(APEX_OLDEST_DRIVER "" CACHE STRING "The CUDA version of the oldest driver that a CUDA variant runs on")
set(APEX_ARCHITECTURES 75 80 90 100 120 CACHE STRING "GPUs that get machine code; the last gets PTX too")

# Not find_package(Torch): it would add the unstable C++ ABI's flags, and search the machine for a CUDA toolkit.
find_path(TORCH_INCLUDE_DIR torch/csrc/stable/library.h REQUIRED)
if(CMAKE_CROSSCOMPILING)
  include(torch_names.cmake)
else()
  find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
endif()

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE avx2_sources CONFIGURE_DEPENDS *_avx2.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)

add_library(apex SHARED ${host_sources})
set_target_properties(
  apex
  PROPERTIES CXX_STANDARD 17
             CXX_STANDARD_REQUIRED ON
             CXX_EXTENSIONS OFF
             CXX_VISIBILITY_PRESET hidden
             VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(apex PRIVATE .)
target_include_directories(apex SYSTEM PRIVATE "${TORCH_INCLUDE_DIR}")
target_compile_definitions(apex PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(apex PRIVATE "${TORCH_CPU_LIBRARY}")

if(MSVC)
  set(conformance_flags /permissive- /Zc:__cplusplus /Zc:preprocessor /bigobj /utf-8)
  set(host_flags ${conformance_flags} /W3 /fp:precise)
  set(avx2_flags /arch:AVX2)
else()
  # No errno and no traps, so that loops vectorise; no contraction, so that every instruction set rounds alike.
  set(host_flags -O3 -Wall -Wextra -fno-math-errno -fno-trapping-math -ffp-contract=off)
  set(avx2_flags -mavx2 -mf16c)
  # With a C++ runtime of its own, the library also loads outside conda, on any manylinux_2_28 system.
  target_link_options(apex PRIVATE -static-libstdc++ LINKER:--gc-sections,--no-undefined,--exclude-libs,ALL)
endif()
if(WIN32)
  target_compile_definitions(apex PRIVATE NOMINMAX)
endif()
if(MINGW)
  # GCC for Windows spills AVX registers with aligned moves, to a stack that it does not align.
  list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  target_link_options(apex PRIVATE -static LINKER:--no-insert-timestamp)
  set_target_properties(apex PROPERTIES PREFIX "")
endif()
target_compile_options(apex PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
endif()

if(NOT APEX_VARIANT STREQUAL "cpu")
  list(TRANSFORM APEX_ARCHITECTURES APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
  list(GET APEX_ARCHITECTURES -1 newest_architecture)
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest_architecture}-virtual)
  enable_language(CUDA)
  find_library(TORCH_CUDA_LIBRARY torch_cuda REQUIRED)

  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.cu)
  target_sources(apex PRIVATE ${cuda_sources})
  target_link_libraries(apex PRIVATE "${TORCH_CUDA_LIBRARY}")
  set_target_properties(
    apex
    PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}"
               CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}" # the target is older than the language
               CUDA_STANDARD 17
               CUDA_STANDARD_REQUIRED ON
               CUDA_RUNTIME_LIBRARY Static
               CUDA_VISIBILITY_PRESET hidden)

  set(cuda_flags -Xfatbin=-compress-all -Xptxas=-warn-spills)
  if(MSVC)
    list(TRANSFORM conformance_flags PREPEND -Xcompiler=)
    list(APPEND cuda_flags ${conformance_flags})
  endif()
  target_compile_options(apex PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
  set_property(SOURCE ${binding_sources} APPEND PROPERTY COMPILE_DEFINITIONS USE_CUDA)

  list(JOIN APEX_ARCHITECTURES "," architectures)
  set_property(
    SOURCE bindings/library.cpp APPEND
    PROPERTY COMPILE_DEFINITIONS APEX_VARIANT="${APEX_VARIANT}" APEX_OLDEST_DRIVER="${APEX_OLDEST_DRIVER}"
             APEX_ARCHITECTURES="${architectures}")
endif()

install(TARGETS apex LIBRARY DESTINATION lib RUNTIME DESTINATION bin ARCHIVE EXCLUDE_FROM_ALL)
