from tests.support.compiling import quick_compiles  # noqa: F401
