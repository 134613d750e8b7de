// Jobs to start from. They are text, since `2.0` and `2` are different inputs.

export const PRESETS = [
  {
    name: "Op",
    job: `{
  "label": "matmul",
  "op": "matmul",
  "inputs": [[[1.0, 2.0], [3.0, 4.0]], [[0, 1], [1, 0]]]
}`,
  },
  {
    name: "Steps",
    job: `{
  "label": "softmax of a product",
  "steps": [
    {"op": "random_normal", "shape": [256, 256],
     "dtype": "float32", "seed": 1, "outputs": ["x"]},
    {"op": "matmul", "inputs": ["x", "x"], "outputs": ["y"]},
    {"op": "softmax", "inputs": ["y"], "outputs": ["p"]},
    {"op": "max", "inputs": ["p"], "axis": 1, "outputs": ["best"]}
  ]
}`,
  },
  {
    name: "OpenCL kernel",
    source: `kernel void axpy(float a, global const float* x, global float* y) {
    int i = get_global_id(0);
    y[i] += a * x[i];
}`,
    job: `{
  "label": "axpy in OpenCL",
  "op": "kernel", "language": "opencl", "global_size": 4,
  "args": [2.5, {"in": [1, 2, 3, 4]}, {"inout": [10, 20, 30, 40]}]
}`,
  },
  {
    name: "CUDA kernel",
    source: `__global__ void axpy(float a, const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] += a * x[i];
}`,
    job: `{
  "label": "axpy in CUDA",
  "op": "kernel", "language": "cuda", "grid": 1, "block": 4,
  "args": [2.5, {"in": [1, 2, 3, 4]}, {"inout": [10, 20, 30, 40]}]
}`,
  },
];
