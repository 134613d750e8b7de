// Kernels as they are written for nvcc, with the libraries that come with CUDA.

#include <cstdint>
#include <cstdio>
#include <cooperative_groups.h>
#include <cub/cub.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <mma.h>

namespace cg = cooperative_groups;
using namespace nvcuda;

__global__ void block_sum(const float* x, float* total) {
    using Reduce = cub::BlockReduce<float, 256>;
    __shared__ Reduce::TempStorage scratch;
    const float sum = Reduce(scratch).Sum(x[threadIdx.x]);
    if (threadIdx.x == 0) *total = sum;
}

__global__ void tensor_cores(const half* a, const half* b, float* c) {
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> right;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> product;
    wmma::fill_fragment(product, 0);
    wmma::load_matrix_sync(left, a, 16);
    wmma::load_matrix_sync(right, b, 16);
    wmma::mma_sync(product, left, right, product);
    wmma::store_matrix_sync(c, product, 16, wmma::mem_row_major);
}

__global__ void halve(__nv_bfloat16* x) { x[threadIdx.x] *= __float2bfloat16(0.5f); }

__global__ void ranks(int32_t* x) {
    const cg::grid_group grid = cg::this_grid();
    x[grid.thread_rank()] = grid.thread_rank();
}

__global__ void rotate(int32_t* x) {
    const cg::grid_group grid = cg::this_grid();
    const int32_t later = x[(grid.thread_rank() + 1000) % grid.size()];
    grid.sync();
    x[grid.thread_rank()] = later;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __cluster_dims__(2) hopper(int* blocks) {
    asm volatile("wgmma.fence.sync.aligned;");
    *blocks = cg::this_cluster().num_blocks();
}
#endif
