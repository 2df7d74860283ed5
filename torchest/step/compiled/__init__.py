"""Steps that are traced once and then run as one compiled function, or as one CUDA graph."""
