"""What is logged: means over a window, whole-set metrics, and timings."""
