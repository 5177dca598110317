# libggml-ssd-faulty.so is the library's own objects, with the linker diverting a few calls to faults.cpp.

# Both this library and the emulated one can pose as a host that repacks weights.
add_library(ssd-repack OBJECT ${CMAKE_CURRENT_LIST_DIR}/repack.cpp)
target_link_libraries(ssd-repack PRIVATE ssd-core)
target_link_options(ssd-repack INTERFACE LINKER:--wrap=_ZN3ssd5graph6selectERKNS0_5NodesERNS0_6TargetE
                    LINKER:--wrap=_ZN3ssd4host8Executor8for_cudaERKNS0_5StockE)

set(diverted dlsym aligned_alloc _Znwm _ZN3ssd3cpu4scanERKNS_11ScanProblemEPvii
             _ZN3ssd4cuda4scanERKNS_11ScanProblemERKNS_8ScanPlanEPviS7_)
add_backend(ggml-ssd-faulty ${CMAKE_CURRENT_LIST_DIR}/faults.cpp)
target_link_libraries(ggml-ssd-faulty PRIVATE ssd-cuda ssd-repack)
if(SSD_HAS_CUDA)
    list(APPEND diverted cudaMalloc cudaDriverGetVersion)
    target_compile_definitions(ggml-ssd-faulty PRIVATE SSD_HAS_CUDA)
endif()
list(TRANSFORM diverted PREPEND "LINKER:--wrap=")
target_link_options(ggml-ssd-faulty PRIVATE ${diverted})
