"""Public building blocks that several plugins share. __init__.pyi lists them; only some need numba."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
