"""Index arithmetic and value expressions: what stages are written in, and what the compiler reads."""
