# libggml-ssd-emulated.so runs the source of all kernels but the scan's on the CPU, so that a machine with no
# GPU can test them. Its headers stand in for CUDA's and for arch/ptx/.

file(GLOB emulator CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
file(GLOB_RECURSE kernels RELATIVE ${PROJECT_SOURCE_DIR}/ggml/src CONFIGURE_DEPENDS ggml/src/*.cu
     ggml/src/matmul/cuda/*.cpp)
list(FILTER kernels EXCLUDE REGEX "^(runtime|ops/mamba2/scan)/")
foreach(source IN LISTS kernels)
    string(REPLACE / - name ${source})
    file(CONFIGURE OUTPUT emulated/${name}.cpp CONTENT "#include \"${source}\"\n")
    list(APPEND emulator ${CMAKE_CURRENT_BINARY_DIR}/emulated/${name}.cpp)
endforeach()

add_library(ssd-emulator OBJECT ${emulator})
target_link_libraries(ssd-emulator PRIVATE ssd-core)
target_include_directories(ssd-emulator BEFORE PRIVATE ${CMAKE_CURRENT_LIST_DIR}/include)
# Fortified longjmp refuses to change stacks. Kernels compare ints with CUDA's unsigned indices.
target_compile_options(ssd-emulator PRIVATE -O2 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-sign-compare
                       -Wno-psabi -U_FORTIFY_SOURCE)
add_library(ssd-absent OBJECT ${absent_sources})
target_link_libraries(ssd-absent PRIVATE ssd-core)

# Of two functions with one name the linker keeps the first, which is the emulator's.
add_backend(ggml-ssd-emulated $<TARGET_OBJECTS:ssd-emulator> $<TARGET_OBJECTS:ssd-absent>)
target_link_options(ggml-ssd-emulated PRIVATE LINKER:--allow-multiple-definition)
target_link_libraries(ggml-ssd-emulated PRIVATE ssd-repack)
