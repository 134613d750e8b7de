"""The lowering of each family of ops. A function here takes tensors, emits what it must, and returns tensors."""
