"""The engine of the GRU families: tables trained by row, and on a GPU fixed shapes and CUDA graphs."""
