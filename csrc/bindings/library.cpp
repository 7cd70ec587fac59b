// What this build is, as text that apex/_library.py finds in the file before anything loads it.
#include "core/portability.h"

// CMakeLists.txt defines all three for a CUDA build. The defaults suit one made by hand for Hopper.
#if !defined(APEX_VARIANT)
#if defined(USE_CUDA)
#define APEX_VARIANT "cuda"
#define APEX_OLDEST_DRIVER "12.1"
#define APEX_ARCHITECTURES "90"
#else
#define APEX_VARIANT "cpu"
#define APEX_OLDEST_DRIVER "0.0"
#define APEX_ARCHITECTURES ""
#endif
#endif

extern "C" {

APEX_EXPORT const char* apex_library_marker() {
  return "apex-library version=1.1.0 variant=" APEX_VARIANT " driver=" APEX_OLDEST_DRIVER
         " architectures=" APEX_ARCHITECTURES ";";
}
}
