pytest_plugins = ["arrayops.testing", "pytester"]


def pytest_addoption(parser):
    parser.addoption(
        "--sanitizer",
        action="store_true",
        help="set CuPy up for a run under compute-sanitizer",
    )
    parser.addoption(
        "--nvrtc", action="store_true", help="compile the kernels too; needs CuPy and NVRTC 12"
    )
