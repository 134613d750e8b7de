#!/bin/sh
# A tour with nothing but curl. Set GPUJOBS_URL and GPUJOBS_API_KEY if the service is not a keyless one on this machine.
set -eu

ask() {
    route=$1
    shift
    curl --silent --show-error --fail-with-body -H "Authorization: Bearer ${GPUJOBS_API_KEY:-}" \
        "${GPUJOBS_URL:-http://localhost:8000}$route" "$@"
    echo
}

echo "One op:"
ask /jobs -d '{"op": "matmul", "inputs": [[[1, 2], [3, 4]], [10, 1]]}'

echo "Store a matrix, then find the row that is nearest to a query:"
ask '/arrays/tour?dtype=float32' -X PUT -d '[[1, 0], [0, 1], [0.6, 0.8]]'
ask /jobs -d '{"steps": [{"op": "matmul", "inputs": [{"array": "tour"}, [0.8, 0.6]], "outputs": ["scores"]},
                         {"op": "argmax", "inputs": ["scores"]}]}'
ask /arrays/tour -X DELETE

echo "A kernel of your own:"
ask /jobs -d '{"op": "kernel", "language": "opencl", "global_size": 3, "args": [{"inout": [1, 2, 3]}],
               "source": "kernel void cube(global int* x) { int i = get_global_id(0); x[i] *= x[i] * x[i]; }"}'

echo "A job that runs whether or not you wait, and its answer later:"
id=$(ask /jobs -H 'Prefer: respond-async' -d '{"op": "sum", "inputs": [[20, 22]]}' | cut -d'"' -f4)
ask "/jobs/$id?wait=60"
