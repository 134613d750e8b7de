"""Each module lowers one family of ops. Its functions take tensors, emit any instructions, and return tensors."""
