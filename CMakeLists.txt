cmake_minimum_required(VERSION 3.24)
project(robustops LANGUAGES CXX)

set(INSTRUCTION_SETS portable CACHE STRING "Any of portable, avx2 and avx512")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# A second OpenMP runtime beside torch's own aborts the process on macOS.
if(NOT APPLE)
  find_package(OpenMP REQUIRED)
endif()

set(FLAGS_portable "")
set(FLAGS_avx2 -mavx2 -mfma -mf16c)
set(FLAGS_avx512 ${FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS csrc/*.cpp)

# Separate modules, so that the linker can never hand an AVX-512 copy of an inline function to
# the portable build.
foreach(name IN LISTS INSTRUCTION_SETS)
  pybind11_add_module(_${name} NO_EXTRAS ${SOURCES})
  target_include_directories(_${name} PRIVATE csrc)
  target_compile_definitions(_${name} PRIVATE MODULE_NAME=_${name})
  target_compile_options(_${name} PRIVATE ${FLAGS_${name}} -Wall -Wextra -Wno-psabi
                         -ffp-contract=fast -fno-math-errno -fno-trapping-math
                         # Interleaves the exponentials' long chains, as Clang does by default.
                         "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  if(NOT APPLE)
    target_link_libraries(_${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
endforeach()
