from train.conftest import _compile_once  # noqa: F401 (these runs share their programs, too)
