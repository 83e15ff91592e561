"""The hot loops. Each has its plain, CPU and Triton forms behind one function."""
