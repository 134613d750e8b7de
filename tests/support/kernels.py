"""Kernel jobs that are written once for CUDA and OpenCL."""

from dataclasses import dataclass

_WORDS = {
    "cuda": {"KERNEL": "__global__ void", "GLOBAL": "", "ID0": "threadIdx.x", "ID1": "threadIdx.y"},
    "opencl": {"KERNEL": "kernel void", "GLOBAL": "global", "ID0": "get_global_id(0)", "ID1": "get_global_id(1)"},
}


@dataclass(frozen=True)
class Dialect:
    device: str
    is_cpu: bool

    @property
    def language(self):
        return self.device.split(":")[0]

    def translate(self, source):
        for word, meaning in _WORDS[self.language].items():
            source = source.replace(word, meaning)
        return source

    def step(self, source, *args, size=1, **fields):
        source = self.translate(source)
        launch = {"grid": 1, "block": size} if self.language == "cuda" else {"global_size": size}
        return {"op": "kernel", "language": self.language, "source": source, "args": args, **launch, **fields}

    def job(self, source, *args, **fields):
        return self.step(source, *args, device=self.device, **fields)

    def good(self, **fields):
        """Its result is [43]."""
        return self.job("KERNEL add(GLOBAL int* x, int n) { x[ID0] += n; }", {"inout": [1]}, 42, **fields)

    def crash(self, **fields):
        return self.job("KERNEL crash(GLOBAL int* nowhere) { nowhere[ID0] = 1; }", None, **fields)

    def endless(self, **fields):
        source = "KERNEL spin(volatile GLOBAL int* x) { while (x[0] == 0) x[1]++; }"
        return self.job(source, {"out": {"shape": [2]}}, **fields)
