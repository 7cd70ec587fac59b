# Sets TORCH_CPU_LIBRARY for a cross build. The linker needs only the names of torch's functions, and the stable ABI's
# headers have them all, so no torch for the target platform is needed.
file(READ "${TORCH_INCLUDE_DIR}/torch/csrc/inductor/aoti_torch/c/shim.h" older_functions)
file(READ "${TORCH_INCLUDE_DIR}/torch/csrc/stable/c/shim.h" newer_functions)
string(REGEX MATCHALL "(aoti_)?torch_[a-z0-9_]+\\(" functions "${older_functions}${newer_functions}")
list(REMOVE_DUPLICATES functions)
list(JOIN functions ") {}\nEXPORT " definitions)
file(CONFIGURE OUTPUT torch_names.cpp CONTENT "#define EXPORT extern \"C\" void\nEXPORT ${definitions}) {}\n")

# Never installed: at run time, torch's library of this name is already loaded.
add_library(torch_cpu SHARED "${PROJECT_BINARY_DIR}/torch_names.cpp")
if(WIN32)
  set_target_properties(torch_cpu PROPERTIES PREFIX "")
endif()
set(TORCH_CPU_LIBRARY torch_cpu)
