pytest_plugins = ["arrayops.testing", "pytester"]


def pytest_addoption(parser):
    parser.addoption(
        "--no-memory-pool",
        action="store_true",
        help="give each CuPy array its own allocation, so that compute-sanitizer sees overruns",
    )
    parser.addoption(
        "--nvrtc", action="store_true", help="compile the kernels too; needs CuPy and NVRTC 12"
    )
