"""Seeded random graphs, run fused and unfused, and checked against a float64 reference."""
