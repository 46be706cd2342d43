from tests.conformance import FrameworkAdapter


class Adapter(FrameworkAdapter):
    backend = "paddle"
    lacks = ("float16_autocast", "bfloat16_autocast")  # On the CPU.
