// The source of arithmetic.spv. After a change, run scripts/build-spirv.

kernel void add(global const int* a, global const int* b, global int* sum) {
    const size_t i = get_global_id(0);
    sum[i] = a[i] + b[i];
}

kernel void axpy(float a, global const float* x, global float* y) {
    const size_t i = get_global_id(0);
    y[i] += a * x[i];
}

typedef struct { int low, high; } interval;

kernel void clamp_reversed(global int* x, local int* tile, interval within, int2 shift) {
    const size_t i = get_local_id(0);
    tile[i] = x[i] + shift.x - shift.y;
    barrier(CLK_LOCAL_MEM_FENCE);
    x[i] = clamp(tile[get_local_size(0) - 1 - i], within.low, within.high);
}
