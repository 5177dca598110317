#pragma once

enum cudaDataType { CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3 };
