"""The process and its devices: hosts, the allocator, the compile cache and the choice of kernels."""
