"""NVIDIA GPUs, through the driver API. Importing this loads no driver and initializes nothing."""
