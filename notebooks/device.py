"""The array library that the notebooks run on: CuPy if there is a GPU, and NumPy otherwise."""

import numpy as np

try:
    import cupy
except ImportError:
    cupy = None

if cupy and cupy.cuda.is_available():
    xp, to_host = cupy, cupy.asnumpy
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    DEVICE = f"{name} (CuPy)"
else:
    xp, to_host = np, np.asarray
    DEVICE = "CPU (NumPy)"
