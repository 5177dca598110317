cmake_minimum_required(VERSION 3.24)
project(ggml-ssd LANGUAGES CXX)

set(GGML_SSD_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where there is a CUDA compiler")
option(GGML_SSD_WERROR "Treat warnings as errors" OFF)
option(GGML_SSD_TESTS "Also build the faulty and emulated copies of the library that the tests need" OFF)
set(GGML_SSD_POSED_CAPABILITY "" CACHE STRING "For scripts/older-builds: plan as for an RTX 5090 (120) or a DGX Spark (121)")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT SKBUILD_PROJECT_VERSION_FULL)
    set(SKBUILD_PROJECT_VERSION_FULL development)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${GGML_SSD_WERROR})
include(cmake/cuda.cmake)

# What is in a folder named cuda needs the toolkit, and each absent.cpp stands in for that in a build without it.
file(GLOB_RECURSE core_sources RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS ggml/src/*.cpp ggml/src/*.cu)
set(cuda_sources ${core_sources})
set(absent_sources ${core_sources})
list(FILTER cuda_sources INCLUDE REGEX "/cuda/")
list(FILTER absent_sources INCLUDE REGEX "/absent.cpp$")
list(REMOVE_ITEM core_sources ${cuda_sources} ${absent_sources})

add_library(ssd-core OBJECT ${core_sources})
target_include_directories(ssd-core PUBLIC ggml/include ggml/src)
target_compile_options(ssd-core PUBLIC
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -fno-math-errno -fno-trapping-math>
    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra -Xfatbin=-compress-all>)
set_property(SOURCE ggml/src/host/reports.cpp PROPERTY COMPILE_DEFINITIONS SSD_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
find_package(Threads REQUIRED)
target_link_libraries(ssd-core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(SSD_HAS_CUDA)
    add_library(ssd-cuda OBJECT ${cuda_sources})
    target_include_directories(ssd-cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
    set_property(SOURCE ggml/src/runtime/cuda/devices.cu PROPERTY COMPILE_DEFINITIONS SSD_CUDA_ARCHITECTURES="${SSD_CUDA_NAMES}")
    if(GGML_SSD_POSED_CAPABILITY)
        set_property(SOURCE ggml/src/runtime/cuda/devices.cu APPEND PROPERTY COMPILE_DEFINITIONS
                     SSD_POSED_CAPABILITY=${GGML_SSD_POSED_CAPABILITY})
    endif()
else()
    add_library(ssd-cuda OBJECT ${absent_sources})
endif()
target_link_libraries(ssd-cuda PUBLIC ssd-core)

# The host keeps pointers into the library, so it is never unloaded. Only the C API and ggml's entry points are exported.
function(add_backend name)
    add_library(${name} SHARED ${ARGN})
    target_link_libraries(${name} PRIVATE ssd-core)
    target_link_options(${name} PRIVATE LINKER:-z,nodelete LINKER:--no-undefined
                        LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
    install(TARGETS ${name} LIBRARY DESTINATION ggml_ssd/lib)
endfunction()

add_backend(ggml-ssd)
target_link_libraries(ggml-ssd PRIVATE ssd-cuda)
install(FILES ggml/include/ggml-ssd.h DESTINATION ggml_ssd/include)

add_library(ggml-ssd-preload MODULE ggml/preload/preload.cpp)
target_compile_options(ggml-ssd-preload PRIVATE -Wall -Wextra -fno-exceptions)
target_link_options(ggml-ssd-preload PRIVATE LINKER:--as-needed)
target_link_libraries(ggml-ssd-preload PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS ggml-ssd-preload LIBRARY DESTINATION ggml_ssd/lib)

if(GGML_SSD_TESTS)
    include(tests/faults/faults.cmake)
    include(tests/emulator/emulator.cmake)
endif()
