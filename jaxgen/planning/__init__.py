"""What is decided before weights are read: the mesh, the memory plan and the program sizes."""
